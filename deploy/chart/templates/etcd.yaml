{{- if not .Values.etcd.endpoints }}
{{- $name := printf "%s-etcd" (include "mesh.name" .) }}
{{- $etcd := list . "etcd" }}
{{- $bundled := .Values.etcd.bundled }}
{{- $persistent := $bundled.persistent }}
{{- if kindIs "invalid" $persistent }}
{{- /* Giving a running etcd a volume restarts it empty, so an upgrade does that only when told to. */}}
{{- $persistent = true }}
{{- $running := lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- range dig "spec" "template" "spec" "volumes" list $running }}
{{- if hasKey . "emptyDir" }}{{ $persistent = false }}{{ end }}
{{- end }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  {{- include "mesh.marks" $etcd | nindent 2 }}
spec:
  {{- include "mesh.ipFamilies" . | indent 2 }}
  selector: {{- include "mesh.selector" $etcd | nindent 4 }}
  ports:
    - {name: client, port: 2379, targetPort: client}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  {{- include "mesh.marks" $etcd | nindent 2 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels: {{- include "mesh.selector" $etcd | nindent 6 }}
  template:
    metadata: {{- include "mesh.podMetadata" (append $etcd $bundled) | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      {{- include "mesh.podBasics" . | nindent 6 }}
      {{- include "mesh.placement" (list $bundled list) | indent 6 }}
      containers:
        - name: etcd
          {{- include "mesh.pulled" (list $bundled.image $bundled) | nindent 10 }}
          command:
            - etcd
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://{{ $name }}:2379
            - --listen-peer-urls=http://127.0.0.1:2380
            - --initial-advertise-peer-urls=http://127.0.0.1:2380
            - --initial-cluster=default=http://127.0.0.1:2380
            - --auto-compaction-retention=10m  # Or usage figures fill its quota.
          ports:
            - {name: client, containerPort: 2379}
          readinessProbe:
            httpGet: {path: /health, port: client}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{- toYaml $bundled.resources | nindent 12 }}
          {{- include "mesh.confined" (list (dict "readOnlyRootFilesystem" true)) | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  {{- if not $persistent }}
      volumes:
        - {name: data, emptyDir: {}}
  {{- else if $bundled.volumeSize }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {{- include "mesh.etcdClaim" $bundled | nindent 8 }}
  {{- else }}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: {{ $name }}}
---
# A claim of its own, because an upgrade cannot add a claim template to a StatefulSet.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  {{- include "mesh.marks" $etcd | nindent 2 }}
spec: {{- include "mesh.etcdClaim" $bundled | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "mesh.etcdClaim" -}}
accessModes: [ReadWriteOnce]
{{- with .storageClass }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests: {storage: {{ .volumeSize | default "4Gi" | quote }}}
{{- end }}
