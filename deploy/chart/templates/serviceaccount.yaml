{{- if not .Values.serviceAccount.name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "mesh.serviceAccount" . }}
  {{- include "mesh.marks" (list . "node" .Values.serviceAccount) | nindent 2 }}
{{- end }}
