{{- include "mesh.check" . -}}
{{- include "mesh.eachPool" (list . "mesh.deployment") }}

{{- define "mesh.deployment" -}}
{{- include "mesh.checkPool" . -}}
{{- $grace := include "mesh.graceSeconds" . | int -}}
{{- $node := list . "node" -}}
{{- $annotations := dict "kubectl.kubernetes.io/default-container" "sidecar" -}}
{{- if (.Values.istio).enabled -}}
{{- /* The proxy outlives the drain, and is not on the way to peers or etcd. */ -}}
{{- $proxy := dict "holdApplicationUntilProxyStarts" true "terminationDrainDuration" (printf "%ds" $grace) -}}
{{- $_ := set $annotations "proxy.istio.io/config" (toJson $proxy) -}}
{{- $_ = set $annotations "traffic.sidecar.istio.io/excludeOutboundPorts" (ternary "8033,2379" "8033" (empty .Values.etcd.endpoints)) -}}
{{- end -}}
{{- /* An autoscaled Deployment leaves `replicas` out. But taking that field away would reset it to 1,
so one that has had it goes on repeating its present number. */ -}}
{{- $replicas := .Values.replicas -}}
{{- $unset := false -}}
{{- if (.Values.autoscaling).enabled -}}
{{- $live := lookup "apps/v1" "Deployment" .Release.Namespace (include "mesh.poolName" .) -}}
{{- $unset = or (not $live) (hasKey ($live.metadata.annotations | default dict) "triton-mesh/replicas-unset") -}}
{{- $replicas = ($live.spec).replicas -}}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "mesh.poolName" . }}
  {{- $own := ternary (dict "triton-mesh/replicas-unset" "true") dict $unset }}
  {{- include "mesh.marks" (append $node (dict "annotations" $own)) | nindent 2 }}
spec:
  {{- if not $unset }}
  replicas: {{ int $replicas }}
  {{- end }}
  # A Deployment does not wait for a terminating pod. With this, one has gone before the next is stopped.
  minReadySeconds: {{ $grace }}
  # A step may wait for a drain, the pull of the server's image, and then minReadySeconds.
  progressDeadlineSeconds: {{ add $grace 1200 $grace }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ ternary 1 0 .Values.rollingUpdate.surge }}
      maxUnavailable: {{ ternary 0 1 .Values.rollingUpdate.surge }}
  selector:
    matchLabels: {{- include "mesh.selector" $node | nindent 6 }}
  template:
    {{- $annotations = merge dict .Values.pod.annotations $annotations }}
    metadata: {{- include "mesh.podMarks" (append $node (dict "labels" .Values.pod.labels "annotations" $annotations)) | nindent 6 }}
    spec:
      terminationGracePeriodSeconds: {{ $grace }}
      serviceAccountName: {{ include "mesh.serviceAccount" . }}
      automountServiceAccountToken: false
      {{- include "mesh.podBasics" . | nindent 6 }}
      {{- if include "mesh.sharesProcesses" . }}
      shareProcessNamespace: true
      {{- end }}
      {{- include "mesh.placement" (list (include "mesh.podWithAffinity" . | fromYaml) list) | indent 6 }}
      {{- include "mesh.passedOn" (list .Values.pod "runtimeClassName" "schedulerName" "resourceClaims" "hostAliases" "dnsPolicy" "dnsConfig") | indent 6 }}
      topologySpreadConstraints: {{- include "mesh.spread" . | indent 8 }}
      {{- with print (include "mesh.addedContainers" .Values.pod.initContainers) (include "mesh.zoneFinder" .) }}
      initContainers: {{- indent 8 . }}
      {{- end }}
      containers:
        - {{ include (print "mesh." .Runtime) . | indent 10 | trim }}
        - {{ include "mesh.sidecar" . | indent 10 | trim }}
        {{- include "mesh.addedContainers" .Values.pod.extraContainers | indent 8 }}
      volumes:
        - name: models
          {{- include "mesh.modelVolume" . | nindent 10 }}
        - name: server-output
          emptyDir: {}
        {{- if eq .Runtime "mlserver" }}
        - name: scratch  # Not the sidecar's /tmp, which a model's code must not reach.
          emptyDir: {}
        {{- else }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.triton.sharedMemory }}}
        {{- end }}
        - name: tmp
          emptyDir: {}
        {{- range $name, $secret := include "mesh.secretFolders" . | fromYaml }}
        - name: {{ $name }}
          secret: {secretName: {{ quote $secret }}}
        {{- end }}
        {{- range $index, $claim := .Values.storage.claims }}
        - name: claim-{{ $index }}
          persistentVolumeClaim: {claimName: {{ quote $claim }}, readOnly: true}
        {{- end }}
        {{- include "mesh.zoneVolumes" . | indent 8 }}
        {{- with .Values.pod.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
