# Uses every extension point of the chart.
commonLabels: {team: ml}
commonAnnotations: {cost-centre: "7"}
packageIndexSecret: index
payloadSinkSecret: sink
pools:
  classical: {runtime: mlserver}
triton: &server
  imagePullPolicy: Never
  envFrom: [{configMapRef: {name: server}}]
  securityContext: {capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}}
mlserver: *server
sidecar:
  imagePullPolicy: Always
  envFrom: [{secretRef: {name: proxy}}]
  securityContext: {readOnlyRootFilesystem: false}
storage: {envSecret: aws, diskLimit: 50Gi}
pod:
  initContainers: [{name: prepare, image: tools, command: [sh, -c, "true"]}]
  extraContainers:
    - name: shipper
      image: shipper
      ports: [{containerPort: 2020}]
      volumeMounts: [{name: server-output, mountPath: /output, readOnly: true}]
  topologySpreadConstraints:
    - {topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: DoNotSchedule}
    - {topologyKey: rack, maxSkew: 2, labelSelector: {matchLabels: {team: ml}}}
  schedulerName: packing
  hostAliases: [{ip: 192.0.2.1, hostnames: [models.example]}]
  dnsPolicy: ClusterFirst
  dnsConfig: {options: [{name: ndots, value: "2"}]}
controller:
  <<: &placed
    nodeSelector: {pool: system}
    tolerations: [{key: system, operator: Exists}]
    priorityClassName: system
  enabled: true
apply: *placed
backup:
  <<: *placed
  enabled: true
  existingClaim: backups
  timeZone: Etc/UTC
etcd:
  bundled:
    <<: *placed
    imagePullPolicy: IfNotPresent
tls: {secret: mesh-tls}
service:
  type: LoadBalancer
  labels: {exposed: "true"}
  loadBalancerSourceRanges: [192.0.2.0/24]
  externalTrafficPolicy: Local
networkPolicy:
  extraIngress: [{ports: [{port: 2020}]}]
monitoring: {podMonitor: true, alerts: true, dashboard: true}
extraObjects:
  - {apiVersion: v1, kind: ConfigMap, metadata: {name: "{{ .Release.Name }}-extra"}}
