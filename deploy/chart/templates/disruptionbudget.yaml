{{- include "mesh.eachPool" (list . "mesh.disruptionBudget") }}

{{- define "mesh.disruptionBudget" }}
{{- if .Values.disruptionBudget.enabled }}
{{- $node := list . "node" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "mesh.poolName" . }}
  {{- include "mesh.marks" $node | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "mesh.selector" $node | nindent 6 }}
{{- end }}
{{- end }}
