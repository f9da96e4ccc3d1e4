apiVersion: v1
kind: Service
metadata:
  name: {{ include "mesh.name" . }}
  labels: {{- include "mesh.labels" (list . "node") | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "mesh.selector" (list . "node") | nindent 4 }}
  # The HTTP port asks for no token, so it is left out of what may be a load balancer.
  ports:
    - {name: grpc, port: 8033, targetPort: grpc}
    {{- if .Values.service.rest }}
    - {name: rest, port: 8008, targetPort: rest}
    {{- end }}
