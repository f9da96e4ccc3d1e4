{{/* Short enough to leave room for a StatefulSet's suffixes. */}}
{{- define "mesh.name" -}}
{{- $name := ternary .Release.Name (printf "%s-triton-mesh" .Release.Name) (contains "triton-mesh" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 46 | trimSuffix "-" -}}
{{- end }}

{{/* The mesh's name in etcd. */}}
{{- define "mesh.id" -}}
{{ .Values.mesh | default (printf "%s.%s" .Release.Namespace .Release.Name) }}
{{- end }}

{{/* Takes (list $ COMPONENT). The nodes of each pool have a name of their own, so that no
selector of one pool matches the pods of another. */}}
{{- define "mesh.selector" -}}
app.kubernetes.io/name: triton-mesh{{ if eq (last .) "node" }}{{ with (first .).Pool }}-{{ . }}{{ end }}{{ end }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "mesh.image" -}}
{{ include "mesh.pulled" (list (.Values.sidecar.image | default (printf "triton-mesh:%s" .Chart.AppVersion)) .Values.sidecar) }}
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

{{/* Each of these three is empty for no. Values that an upgrade reuses may lack the newer keys. */}}
{{- define "mesh.servesRest" -}}
{{- if or .Values.service.rest (.Values.service.modelMesh).enabled }}yes{{ end -}}
{{- end }}

{{- define "mesh.scalesItself" -}}
{{- if and (.Values.autoscaling).enabled (not .Values.autoscaling.external) }}yes{{ end -}}
{{- end }}

{{- define "mesh.hasController" -}}
{{- if or (.Values.controller).enabled (include "mesh.eachPool" (list . "mesh.scalesItself")) }}yes{{ end -}}
{{- end }}

{{- define "mesh.ipFamilies" -}}
{{- include "mesh.passedOn" (list .Values.service "ipFamilyPolicy" "ipFamilies") }}
{{- end }}

{{/* Takes a quantity of bytes, as Kubernetes writes it. */}}
{{- define "mesh.bytes" -}}
{{- $scales := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := regexFind "[A-Za-z]+$" (toString .) -}}
{{ mulf (toString . | trimSuffix $unit) (get $scales $unit | default 0) | int64 }}
{{- end }}

{{/* The sidecar would otherwise read its own container's limit. Pages in /dev/shm count as Triton's,
and each of MLServer's processes has its own copy of the libraries. */}}
{{- define "mesh.modelMemory" -}}
{{- $setting := ternary "sharedMemory" "processMemory" (eq .Runtime "triton") -}}
{{- $reserved := mul (include "mesh.bytes" (get .Server $setting)) (add1 (.Server.parallelWorkers | default 0)) -}}
{{- $bytes := sub (include "mesh.bytes" .Server.resources.limits.memory) $reserved -}}
{{- $mebibytes := div (mul $bytes .Server.modelMemoryPercent) (mul 100 1024 1024) -}}
{{- if lt $mebibytes 1 -}}
{{- $cause := ternary "triton.sharedMemory" "mlserver.processMemory × (parallelWorkers + 1)" (eq .Runtime "triton") -}}
{{- fail (printf "%s%s leaves no memory for models. Lower it, or raise %s.resources.limits.memory." .Where $cause .Runtime) -}}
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

{{- define "mesh.mayHaveSeveralGpus" -}}
{{- range $resource, $count := .Values.triton.resources.limits -}}
{{- if and (hasPrefix "nvidia.com/" $resource) (gt (int $count) 1) }}yes{{ end -}}
{{- end -}}
{{- if .Values.triton.resources.claims }}yes{{ end -}}
{{- end }}

{{/* Empty unless the two can run as different users. Otherwise a model's code could signal the
sidecar, and read its environment and its secrets through /proc. */}}
{{- define "mesh.sharesProcesses" -}}
{{- $pod := .Values.pod.securityContext | default dict -}}
{{- if and .Server.measureMemory $pod.runAsUser $pod.fsGroup }}yes{{ end -}}
{{- end }}

{{- define "mesh.podBasics" -}}
# A Service named triton-mesh would set TRITON_MESH_PORT and more, among the sidecar's own variables.
enableServiceLinks: false
securityContext: {{- toYaml .Values.pod.securityContext | nindent 2 }}
{{- with .Values.pod.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Shell lines that also write the server's output to a file, for `triton-mesh logs`. The file's
last megabyte moves to server.log.1. If the file cannot be written, the output still flows. */}}
{{- define "mesh.keepsOutput" -}}
(cd /var/log/triton-mesh && rm -f .output .copy && mkfifo .output .copy) && {
  (
    cd /var/log/triton-mesh && trap '' HUP INT TERM PIPE && unset LD_PRELOAD
    tee .copy < .output &
    SHELL=/bin/sh split --bytes=1M < .copy \
      --filter='mv -f server.log server.log.1 2> /dev/null; cat > server.log || cat > /dev/null'
    wait
  ) &
  copier=$!
  exec > /var/log/triton-mesh/.output 2>&1
}
{{- end }}

{{/* Shell lines that run the given command as the server, and exit with its status. The shell stays
as its parent, because the end of a container's first process kills the copying, and the server's
last lines with it. The wait for those is bounded, as a model's process may hold the output open. */}}
{{- define "mesh.runsServer" -}}
trap 'signalled=yes; kill -TERM $! 2> /dev/null' INT TERM
{{ . }} &
while signalled=; wait $!; status=$?; [ -n "$signalled" ]; do :; done
exec > /dev/null 2>&1
unset LD_PRELOAD
for _ in 1 2 3 4 5 6 7 8 9 10; do kill -0 "$copier" && sleep 0.1; done
exit "$status"
{{- end }}

{{- define "mesh.awaitsDrain" -}}
lifecycle:
  # Holds back the server's SIGTERM until the sidecar has drained. The port is the sidecar's, and is
  # a number because a name would be looked up in this container.
  preStop:
    httpGet: {path: /prestop, port: 8090}
{{- end }}

{{/* Read by `run` and by every other command, so `kubectl exec` needs no settings. */}}
{{- define "mesh.credentials" -}}
- name: TRITON_MESH_ADMIN_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ include "mesh.tokenSecret" . | quote }}, key: admin-token}
{{- include "mesh.clientTls" (list . .Release.Namespace) }}
{{- end }}

{{/* Takes (list $ NAMESPACE), where NAMESPACE is that of the mesh. */}}
{{- define "mesh.clientTls" -}}
{{- $namespace := last . }}
{{- with first . }}
{{- if .Values.tls.secret }}
- {name: TRITON_MESH_TLS_CERT, value: /etc/triton-mesh/tls/tls.crt}
- {name: TRITON_MESH_TLS_KEY, value: /etc/triton-mesh/tls/tls.key}
- {name: TRITON_MESH_TLS_CA, value: /etc/triton-mesh/tls/ca.crt}
- name: TRITON_MESH_TLS_SERVER_NAME
  value: {{ .Values.tls.serverName | default (printf "%s.%s.svc" (include "mesh.name" .) $namespace) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* What the schema could refuse, but not explain. */}}
{{- define "mesh.check" -}}
{{- $etcd := .Values.etcd -}}
{{- if and (has "IPv6" (.Values.service.ipFamilies | default list)) (not .Values.ipv6) -}}
{{- fail "IPv6 in service.ipFamilies needs ipv6: true." -}}
{{- else if and .Values.tls.clientAuth (not .Values.tls.secret) -}}
{{- fail "tls.clientAuth needs tls.secret." -}}
{{- else if and (or $etcd.tlsSecret $etcd.loginSecret) (not $etcd.endpoints) -}}
{{- fail "The bundled etcd has no TLS or login. Set etcd.endpoints." -}}
{{- else if and $etcd.clientCertificate (not $etcd.tlsSecret) -}}
{{- fail "etcd.clientCertificate needs etcd.tlsSecret." -}}
{{- else if and $etcd.tlsSecret (contains "http://" (join "," $etcd.endpoints)) -}}
{{- fail "etcd.tlsSecret needs https:// in etcd.endpoints." -}}
{{- else if and .Values.payloadSink .Values.payloadSinkSecret -}}
{{- fail "payloadSink and payloadSinkSecret both name a sink. Keep one." -}}
{{- else if regexMatch "^[a-z]+://[^/]*@" (.Values.payloadSink | default "") -}}
{{- fail "payloadSink holds credentials, which the Deployment would show. Put the address in a Secret under the key url, and name that in payloadSinkSecret." -}}
{{- else if and .Values.packageIndex .Values.packageIndexSecret -}}
{{- fail "packageIndex and packageIndexSecret both name an index. Keep one." -}}
{{- else if regexMatch "^[a-z]+://[^/]*@" (.Values.packageIndex | default "") -}}
{{- fail "packageIndex holds credentials, which the Deployment would show. Put the address in a Secret under the key url, and name that in packageIndexSecret." -}}
{{- end -}}
{{- end }}
