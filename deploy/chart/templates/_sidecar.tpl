{{- define "mesh.sidecar" -}}
{{- $etcd := .Values.etcd -}}
{{- $any := ternary "[::]" "0.0.0.0" (.Values.ipv6 | default false) -}}
name: sidecar
{{ include "mesh.image" . }}
args:
  - run
  - --node-id=$(POD_NAME)
  - --mesh={{ include "mesh.id" . }}
  {{- with .Pool }}
  - --pool={{ . }}
  {{- end }}
  - --listen={{ $any }}:8033
  - --http-listen={{ $any }}:8090
  {{- if include "mesh.servesRest" . }}
  - --rest-listen={{ $any }}:8008
  {{- end }}
  - --advertise=$(POD_IP):8033
  {{- if eq .Runtime "mlserver" }}
  - --mlserver=127.0.0.1:8081
  {{- else }}
  - --triton=127.0.0.1:8001
  - --triton-metrics=127.0.0.1:8002
  {{- end }}
  - --triton-log=/var/log/triton-mesh/server.log
  - --model-dir=/models
  {{- include "mesh.diskFlags" . | indent 2 }}
  - --memory={{ include "mesh.modelMemory" . }}
  {{- if or (eq .Runtime "mlserver") (not (include "mesh.hasGpu" .)) }}
  - --gpu-memory=0
  {{- else if .Values.triton.gpuMemory }}
  - --gpu-memory={{ .Values.triton.gpuMemory }}
  {{- else }}
  - --min-gpus=1
  {{- end }}
  - --drain-timeout={{ int .Values.drain.timeoutSeconds }}s
  - --drain-linger={{ int .Values.drain.lingerSeconds }}s
  {{- if .Server.restartWhenStuck }}
  - --restart-triton
  {{- end }}
  - --etcd={{ join "," $etcd.endpoints | default (printf "http://%s-etcd:2379" (include "mesh.name" .)) }}
  {{- if $etcd.tlsSecret }}
  - --etcd-ca=/etc/triton-mesh/etcd/ca.crt
  {{- end }}
  {{- if $etcd.clientCertificate }}
  - --etcd-cert=/etc/triton-mesh/etcd/tls.crt
  - --etcd-key=/etc/triton-mesh/etcd/tls.key
  {{- end }}
  {{- if .Values.tls.clientAuth }}
  - --tls-client-auth
  {{- end }}
  {{- if .Values.tokens.ownersSecret }}
  - --owner-tokens=/etc/triton-mesh/owners
  {{- end }}
  {{- if .Values.storage.keysSecret }}
  - --storage-config=/etc/triton-mesh/storage
  {{- end }}
  {{- range .Values.storage.allowedSources }}
  - {{ printf "--allow-source=%s" . | quote }}
  {{- end }}
  {{- range $key, $value := .Values.sidecar.labels }}
  - {{ printf "--label=%s=%s" $key $value | quote }}
  {{- end }}
  {{- range .Values.sidecar.extraArgs }}
  - {{ quote . }}
  {{- end }}
env:
  - name: POD_NAME
    valueFrom:
      fieldRef: {fieldPath: metadata.name}
  - name: POD_IP
    valueFrom:
      fieldRef: {fieldPath: status.podIP}
  {{- include "mesh.credentials" . | nindent 2 }}
  {{- if .Values.tokens.requireForInference }}
  - name: TRITON_MESH_INFERENCE_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ include "mesh.tokenSecret" . | quote }}, key: inference-token}
  {{- end }}
  {{- with $etcd.loginSecret }}
  - name: TRITON_MESH_ETCD_USER
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: username}
  - name: TRITON_MESH_ETCD_PASSWORD
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: password}
  {{- end }}
  {{- /* These are no arguments, because a model's code can read the sidecar's command line. */}}
  {{- with .Values.packageIndex }}
  - {name: TRITON_MESH_PACKAGE_INDEX, value: {{ quote . }}}
  {{- end }}
  {{- with .Values.packageIndexSecret }}
  - name: TRITON_MESH_PACKAGE_INDEX
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: url}
  {{- end }}
  {{- with .Values.payloadSink }}
  - {name: TRITON_MESH_PAYLOAD_SINK, value: {{ quote . }}}
  {{- end }}
  {{- with .Values.payloadSinkSecret }}
  - name: TRITON_MESH_PAYLOAD_SINK
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: url}
  {{- end }}
  {{- if include "mesh.poolZoneFrom" . }}
  - {name: TRITON_MESH_ZONE_FILE, value: /etc/triton-mesh/zone/zone}
  {{- end }}
  {{- with .Values.sidecar.env }}{{ toYaml . | nindent 2 }}{{ end }}
{{- $sources := .Values.sidecar.envFrom | default list }}
{{- with .Values.storage.envSecret }}{{ $sources = prepend $sources (dict "secretRef" (dict "name" .)) }}{{ end }}
{{- include "mesh.passedOn" (list (dict "envFrom" $sources) "envFrom") }}
ports:
  - {name: grpc, containerPort: 8033}
  - {name: http, containerPort: 8090}
  {{- if include "mesh.servesRest" . }}
  - {name: rest, containerPort: 8008}
  {{- end }}
startupProbe:
  httpGet: {path: /live, port: http}
  periodSeconds: 1
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /live, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3
  terminationGracePeriodSeconds: 10  # A hung sidecar cannot drain.
readinessProbe:
  httpGet: {path: /ready, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 2
resources: {{- include "mesh.sidecarResources" . | nindent 2 }}
{{- $context := dict "readOnlyRootFilesystem" true }}
{{- if include "mesh.sharesProcesses" . }}{{ $_ := set $context "runAsUser" (add1 .Values.pod.securityContext.runAsUser) }}{{ end }}
{{ include "mesh.confined" (list .Values.sidecar.securityContext $context) }}
volumeMounts:
  - {name: models, mountPath: /models}
  - {name: server-output, mountPath: /var/log/triton-mesh, readOnly: true}
  - {name: tmp, mountPath: /tmp}
  {{- range $name, $_ := include "mesh.secretFolders" . | fromYaml }}
  - {name: {{ $name }}, mountPath: /etc/triton-mesh/{{ $name }}, readOnly: true}
  {{- end }}
  {{- range $index, $claim := .Values.storage.claims }}
  - {name: claim-{{ $index }}, mountPath: {{ printf "/pvc_mounts/%s" $claim | quote }}, readOnly: true}
  {{- end }}
  {{- if include "mesh.poolZoneFrom" . }}
  - {name: mesh-zone, mountPath: /etc/triton-mesh/zone, readOnly: true}
  {{- end }}
  {{- with .Values.sidecar.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{/* Each folder under /etc/triton-mesh, and its secret. Mounted whole, so that renewals arrive. */}}
{{- define "mesh.secretFolders" -}}
{{- range $name, $secret := dict "tls" .Values.tls.secret "etcd" .Values.etcd.tlsSecret "storage" .Values.storage.keysSecret "owners" .Values.tokens.ownersSecret }}
{{- if $secret }}
{{ $name }}: {{ quote $secret }}
{{- end }}
{{- end }}
{{- end }}
