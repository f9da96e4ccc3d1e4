{{- if include "mesh.eachPool" (list . "mesh.zoneFinder") }}
{{- $name := printf "%s-zone" (include "mesh.name" .) }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  {{- include "mesh.marks" (list . "node") | nindent 2 }}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  {{- include "mesh.marks" (list . "node") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "mesh.serviceAccount" . }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
