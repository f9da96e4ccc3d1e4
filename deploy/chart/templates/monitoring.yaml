{{- $name := include "mesh.name" . }}
{{- $labels := merge (include "mesh.labels" (list . "node") | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
# Pods rather than endpoints, so that a pod is scraped all through its drain.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "mesh.everyNode" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: 15s}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- merge (dict) $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  triton-mesh.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
