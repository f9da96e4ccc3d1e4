{{- if not .Values.tokens.secret }}
{{- $name := include "mesh.tokenSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  {{- include "mesh.marks" (list . "node") | nindent 2 }}
data:
  {{- range list "admin-token" "inference-token" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
