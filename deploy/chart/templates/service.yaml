{{- $name := include "mesh.name" . }}
{{- $headless := list }}
{{- if .Values.service.headless }}
{{- $headless = append $headless (printf "%s-headless" $name) }}
{{- end }}
{{- if (.Values.service.modelMesh).enabled }}
{{- $headless = append $headless .Values.service.modelMesh.name }}
{{- end }}
{{- range prepend $headless $name }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ . }}
  {{- include "mesh.marks" (list $ "node" (ternary $.Values.service dict (eq . $name))) | nindent 2 }}
spec:
  {{- if eq . $name }}
  type: {{ $.Values.service.type }}
  {{- include "mesh.passedOn" (list $.Values.service "loadBalancerClass" "loadBalancerSourceRanges" "externalTrafficPolicy" "trafficDistribution") | indent 2 }}
  {{- else }}
  clusterIP: None
  {{- end }}
  {{- include "mesh.ipFamilies" $ | indent 2 }}
  selector: {{- include "mesh.everyNode" $ | nindent 4 }}
  # The HTTP port asks for no token, so it is left out of what may be a load balancer.
  ports:
    - name: grpc
      port: 8033
      targetPort: grpc
      {{- if ($.Values.istio).enabled }}
      appProtocol: {{ ternary "grpc" "tls" (empty $.Values.tls.secret) }}
      {{- end }}
    {{- if include "mesh.servesRest" $ }}
    - name: {{ ternary "http" "rest" (eq . (($.Values.service.modelMesh).name | default "")) }}
      port: 8008
      targetPort: rest
      {{- if ($.Values.istio).enabled }}
      appProtocol: {{ ternary "http" "tls" (empty $.Values.tls.secret) }}
      {{- end }}
    {{- end }}
{{- end }}
