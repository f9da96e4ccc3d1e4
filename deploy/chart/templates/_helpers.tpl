{{/* Short enough to leave room for a StatefulSet's suffixes. */}}
{{- define "mesh.name" -}}
{{- $name := ternary .Release.Name (printf "%s-triton-mesh" .Release.Name) (contains "triton-mesh" .Release.Name) -}}
{{- $name | trunc 46 | trimSuffix "-" -}}
{{- end }}

{{/* These two take (list $ COMPONENT). */}}
{{- define "mesh.selector" -}}
app.kubernetes.io/name: triton-mesh
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "mesh.labels" -}}
{{ include "mesh.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "mesh.image" -}}
{{ .Values.sidecar.image | default (printf "triton-mesh:%s" .Chart.AppVersion) | quote }}
{{- end }}

{{- define "mesh.tokenSecret" -}}
{{ .Values.tokens.secret | default (printf "%s-tokens" (include "mesh.name" .)) }}
{{- end }}

{{- define "mesh.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (include "mesh.name" .) }}
{{- end }}

{{- define "mesh.graceSeconds" -}}
{{ add .Values.drain.timeoutSeconds .Values.drain.lingerSeconds 15 }}
{{- end }}

{{/* Takes a size that the schema has passed. */}}
{{- define "mesh.bytes" -}}
{{- $scales := dict "M" 1e6 "G" 1e9 "T" 1e12 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{ mulf (regexFind "^[0-9.]+" .) (get $scales (regexFind "[A-Za-z]+$" .)) | int64 }}
{{- end }}

{{/* The sidecar would otherwise read its own container's limit. Pages in /dev/shm count as Triton's. */}}
{{- define "mesh.modelMemory" -}}
{{- $triton := .Values.triton -}}
{{- $bytes := sub (include "mesh.bytes" $triton.resources.limits.memory) (include "mesh.bytes" $triton.sharedMemory) -}}
{{- $mebibytes := div (mul $bytes $triton.modelMemoryPercent) (mul 100 1024 1024) -}}
{{- if lt $mebibytes 1 -}}
{{- fail "triton.sharedMemory leaves no memory for models. Lower it, or raise triton.resources.limits.memory." -}}
{{- end -}}
{{ $mebibytes }}Mi
{{- end }}

{{/* Empty unless Triton's container asks for a GPU, a slice of one, or a device claim. */}}
{{- define "mesh.hasGpu" -}}
{{- range $resource, $count := .Values.triton.resources.limits -}}
{{- if and (hasPrefix "nvidia.com/" $resource) (int $count) }}yes{{ end -}}
{{- end -}}
{{- if .Values.triton.resources.claims }}yes{{ end -}}
{{- end }}

{{/* Empty unless the two can run as different users. Otherwise a model's code could signal the
sidecar, and read its environment and its secrets through /proc. */}}
{{- define "mesh.sharesProcesses" -}}
{{- $pod := .Values.pod.securityContext | default dict -}}
{{- if and .Values.triton.measureMemory $pod.runAsUser $pod.fsGroup }}yes{{ end -}}
{{- end }}

{{- define "mesh.podBasics" -}}
# A Service named triton-mesh would set TRITON_MESH_PORT and more, among the sidecar's own variables.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext: {{- toYaml .Values.pod.securityContext | nindent 2 }}
{{- with .Values.pod.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "mesh.unprivileged" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{/* Read by `run` and by every other command, so `kubectl exec` needs no settings. */}}
{{- define "mesh.credentials" -}}
- name: TRITON_MESH_ADMIN_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ include "mesh.tokenSecret" . | quote }}, key: admin-token}
{{- if .Values.tls.secret }}
- {name: TRITON_MESH_TLS_CERT, value: /etc/triton-mesh/tls/tls.crt}
- {name: TRITON_MESH_TLS_KEY, value: /etc/triton-mesh/tls/tls.key}
- {name: TRITON_MESH_TLS_CA, value: /etc/triton-mesh/tls/ca.crt}
- name: TRITON_MESH_TLS_SERVER_NAME
  value: {{ .Values.tls.serverName | default (printf "%s.%s.svc" (include "mesh.name" .) .Release.Namespace) | quote }}
{{- end }}
{{- end }}

{{/* What the schema could refuse, but not explain. */}}
{{- define "mesh.check" -}}
{{- $etcd := .Values.etcd -}}
{{- if and (not .Values.rollingUpdate.surge) (eq (int .Values.replicas) 1) -}}
{{- fail "A single pod has nowhere to drain to. Set rollingUpdate.surge, or raise replicas." -}}
{{- else if and .Values.tls.clientAuth (not .Values.tls.secret) -}}
{{- fail "tls.clientAuth needs tls.secret." -}}
{{- else if and (or $etcd.tlsSecret $etcd.loginSecret) (not $etcd.endpoints) -}}
{{- fail "The bundled etcd has no TLS or login. Set etcd.endpoints." -}}
{{- else if and $etcd.clientCertificate (not $etcd.tlsSecret) -}}
{{- fail "etcd.clientCertificate needs etcd.tlsSecret." -}}
{{- else if and $etcd.tlsSecret (contains "http://" (join "," $etcd.endpoints)) -}}
{{- fail "etcd.tlsSecret needs https:// in etcd.endpoints." -}}
{{- end -}}
{{- end }}
