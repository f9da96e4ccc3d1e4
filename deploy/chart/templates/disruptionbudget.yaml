{{- include "mesh.eachPool" (list . "mesh.disruptionBudget") }}

{{- define "mesh.disruptionBudget" }}
{{- if .Values.disruptionBudget.enabled }}
{{- $node := list . "node" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "mesh.poolName" . }}
  labels: {{- include "mesh.labels" $node | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "mesh.selector" $node | nindent 6 }}
{{- end }}
{{- end }}
