replicas: 3  # Unless autoscaling is enabled.
runtime: triton  # Or mlserver, for scikit-learn, XGBoost, LightGBM and MLflow models.

# More pools of nodes in the same mesh, by name, each a Deployment. The rest of this file describes
# the main pool. See pools.example.yaml. A pool takes replicas (default 1), autoscaling, drain,
# rollingUpdate, runtime, triton or mlserver, sidecar, pod, disruptionBudget, storage.diskLimit and
# storage.modelFolder. Each setting that it gives, such as triton.resources, replaces the main pool's
# whole. It inherits the others, apart from replicas and autoscaling.
pools: {}

# Each pool's Deployment follows the number of nodes that the planner wants in it.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  upAfterSeconds: 10  # How long more pods must have been wanted, in any pool.
  downAfterSeconds: 600  # The same for each pod fewer.
  external: false  # Leave it to KEDA or the like. The four values above are then not used.

# Serves this namespace's InferenceServices that are marked for ModelMesh, and its Predictors.
controller:
  enabled: false
  installDefinitions: false  # Of those two kinds, where the cluster has none. They are never removed.
  onDemand: false  # Objects that give no minReplicas load on their first request.
  owner: ""  # Of its models. Default: the namespace's name.
  tokenSecret: ""  # Holds owner-token, which it then uses in place of the admin token.
  meshNamespace: ""  # Where the mesh is, if only the controller is rendered for this namespace.
  # These hold for its pod, which autoscaling also starts.
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 512Mi}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []  # Default: pod.tolerations.
  affinity: {}
  priorityClassName: ""

# Entries of a model file, which Helm checks. A Job applies them after each install, upgrade and
# rollback, and deletes the models that this release applied before and no longer lists. They belong
# to the owner helm.NAMESPACE.RELEASE. Entries of `kind: Owner` are applied too, and never deleted.
models: []
apply:
  # Fail the release unless every model comes to serve. Give Helm --wait as well, or the Job
  # starts when only the first pod is there to hold them. A Job that deletes a model always waits.
  wait: false
  timeoutSeconds: 1200
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []  # Default: pod.tolerations.
  affinity: {}
  priorityClassName: ""

# Where the packages of a model's requirements.txt come from. With neither, none are installed.
packageIndex: ""  # The address of a Python package index.
packageIndexSecret: ""  # Holds that address as url, which may then have credentials.

# Where models with log_payloads send their requests and replies, as CloudEvents.
payloadSink: ""  # An HTTP address, such as that of a Knative broker.
payloadSinkSecret: ""  # Holds that address as url, which may then have credentials.

# A CronJob writes `triton-mesh export` to a volume. docs/kubernetes.md says how to restore it.
backup:
  enabled: false
  existingClaim: ""  # A PersistentVolumeClaim. Each mesh writes to a folder of its own name.
  schedule: 17 * * * *
  timeZone: ""  # Default: the cluster's.
  keep: 48  # A run that finds no change adds none.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []  # Default: pod.tolerations.
  affinity: {}
  priorityClassName: ""

# The pod's grace period is these two and 15 s.
drain:
  timeoutSeconds: 110
  lingerSeconds: 5

rollingUpdate:
  # true: a new pod starts before an old one drains, which takes a spare GPU.
  # false: an old pod drains to the others first, which must have room for its copies.
  surge: true

triton:
  image: nvcr.io/nvidia/tritonserver:26.07-py3  # Or 26.07-vllm-python-py3, or 26.07-trtllm-python-py3.
  imagePullPolicy: ""  # Default: Always for the tag latest, and otherwise IfNotPresent.
  resources:
    requests: {cpu: "1"}
    limits: {memory: 8Gi}  # For a GPU, add nvidia.com/gpu: 1.
  sharedMemory: 1Gi  # /dev/shm, through which Python models get their tensors.
  modelMemoryPercent: 85  # Models may take this much of the memory limit less sharedMemory.
  gpuMemory: ""  # Per GPU, comma-separated. Default: from Triton's metrics.
  restartWhenStuck: true  # Hand off and restart a Triton that hung models or leaks have made useless.
  # Let the sidecar see Triton's processes, to measure models. It then runs as the user after
  # pod.securityContext.runAsUser, and shares the model folder through fsGroup. Needs both.
  measureMemory: true
  tcmalloc: true  # Preload it if the image has it, so that unloads give memory back.
  extraArgs: []
  env: []
  envFrom: []
  volumeMounts: []
  securityContext: {}  # Each field replaces the chart's. The user is set in pod.securityContext.

mlserver:  # For each pool whose runtime is mlserver.
  # A pickle needs the library versions that wrote it. deploy/mlserver.Dockerfile builds an image with yours.
  image: docker.io/seldonio/mlserver:1.7.1
  imagePullPolicy: ""
  parallelWorkers: 1  # Processes that run requests. Each of them, and their parent, loads every model.
  resources:
    requests: {cpu: "1"}
    limits: {memory: 4Gi}
  processMemory: 256Mi  # What each of those processes takes with its libraries and no model.
  modelMemoryPercent: 85  # Models may take this much of the memory limit less that of the processes.
  restartWhenStuck: true  # These two are as for Triton.
  measureMemory: true
  env: []
  envFrom: []
  volumeMounts: []  # Only /tmp and the model folder are writable without one.
  securityContext: {}

sidecar:
  image: ""  # Default: triton-mesh:<appVersion>. Build it from deploy/Dockerfile.
  imagePullPolicy: ""  # It holds for the Jobs and the controller as well.
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 4Gi}  # At least four times --max-requests-size.
  labels: {}  # What a model's node_labels select. A zone here replaces that of the Node.
  extraArgs: []
  env: []
  envFrom: []
  volumeMounts: []
  securityContext: {}

mesh: ""  # Meshes that share an etcd stay apart. Default: <namespace>.<release>.

etcd:
  endpoints: []  # With none, the bundled etcd is installed.
  tlsSecret: ""  # Holds ca.crt.
  clientCertificate: false  # That secret also holds tls.crt and tls.key.
  loginSecret: ""  # Holds username and password.
  bundled:  # One member without authentication, for trying the mesh out.
    image: gcr.io/etcd-development/etcd:v3.5.21
    imagePullPolicy: ""
    # Whether its data is on a volume. Without one, the sidecars restore it after each move.
    persistent: null  # Default: true, except in an upgrade of an etcd that has no volume.
    volumeSize: ""  # Default: 4Gi. Set it only at the install. The volume then outlives an uninstall.
    storageClass: ""  # Default: the cluster's.
    resources:
      requests: {cpu: 100m, memory: 128Mi}
      limits: {memory: 1Gi}
    podLabels: {}
    podAnnotations: {}
    nodeSelector: {}
    tolerations: []
    affinity: {}
    priorityClassName: ""

tokens:
  secret: ""  # Holds admin-token, and inference-token if required. Default: generated once.
  requireForInference: false
  ownersSecret: ""  # Holds a key for each owner, with tokens that change only that owner's models.

tls:
  secret: ""  # Holds tls.crt, tls.key and ca.crt.
  serverName: ""  # A name in that certificate. Default: <service>.<namespace>.svc.
  clientAuth: false

storage:
  keysSecret: ""  # One JSON entry for each storage_key, as in ModelMesh's storage-config.
  envSecret: ""  # AWS_*, AZURE_* or GOOGLE_* variables.
  allowedSources: []  # With none, models may come from anywhere.
  claims: []  # PersistentVolumeClaims that pvc:// sources name. Each is mounted read-only.
  # The disk for each pod's models, such as 100Gi. It sets the volume's size, the request for
  # ephemeral storage and what the sidecar may fill. Allow three times the models that a pod holds.
  diskLimit: ""
  modelFolder: {}  # The volume that the server loads from, one for each pod. Default: an emptyDir.

service:
  type: ClusterIP
  rest: false  # Also serve KServe v2 over HTTP and OpenAI's routes, on port 8008.
  # These six hold for the main Service.
  labels: {}
  annotations: {}
  loadBalancerClass: ""
  loadBalancerSourceRanges: []
  externalTrafficPolicy: ""
  trafficDistribution: ""  # PreferSameZone, or PreferClose before Kubernetes 1.34.
  headless: true  # Also <name>-headless, for clients that balance by themselves.
  modelMesh:  # Also one as ModelMesh had it: headless, with gRPC and REST.
    enabled: false
    name: modelmesh-serving
  # These two hold for every Service. Default: the cluster's.
  ipFamilyPolicy: ""
  ipFamilies: []

# Where a pod learns the zone of its Node, for the label zone: podLabel, endpointSlice or none.
zoneFrom: ""  # Default: podLabel from Kubernetes 1.35, and endpointSlice before that.

ipv6: false  # Listen on IPv6 as well as IPv4.

istio:
  enabled: false  # Set it where Istio injects its proxy.

networkPolicy:
  enabled: true
  clients:  # May reach the gRPC and REST ports.
    - podSelector: {}
  observers:  # May reach the metrics and the status page.
    - podSelector: {}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  extraIngress: []  # More rules, as for the ports of pod.extraContainers.

disruptionBudget:
  enabled: true
  maxUnavailable: 1

monitoring:
  podMonitor: false
  alerts: false  # A PrometheusRule. It covers every mesh, so one release is enough.
  dashboard: false  # A ConfigMap labelled grafana_dashboard. Likewise.
  labels: {}  # What your Prometheus selects by.
  runbookUrl: ""  # Where your readers find docs/troubleshooting.md. Each alert links to a heading of it.
  alertLabels: {}  # Added to every alert.
  disabledAlerts: []
  # A model is slow when its 95th percentile, or that of its first token, is above this. The limit is
  # exact at 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5 and 10, and is interpolated elsewhere.
  slowSeconds: 2.5
  slowSecondsByModel: {}  # As in {ranker: 0.1}.

serviceAccount:
  name: ""  # An existing one. Default: one is made.
  annotations: {}  # For workload identity.

pod:
  spread: ScheduleAnyway  # Over hosts. DoNotSchedule insists.
  # The default is [{topologyKey: topology.kubernetes.io/zone}]. The chart fills in the pool's
  # labelSelector, a maxSkew of 1 and ScheduleAnyway. One over hosts replaces the chart's.
  topologySpreadConstraints: []
  # One with no securityContext gets the chart's.
  initContainers: []
  extraContainers: []
  labels: {}
  annotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""
  resourceClaims: []
  hostAliases: []
  dnsPolicy: ""
  dnsConfig: {}
  volumes: []
  # These two hold for the Jobs, the controller and the bundled etcd as well.
  imagePullSecrets: []
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    seccompProfile: {type: RuntimeDefault}

# For every object and pod. The chart's own labels win over any value, and no selector changes.
commonLabels: {}
commonAnnotations: {}
fullnameOverride: ""  # Replaces <release>-triton-mesh in every name. Set it only at the install.
extraObjects: []  # More manifests. Each is a template, and may use {{ .Release.Name }}.
