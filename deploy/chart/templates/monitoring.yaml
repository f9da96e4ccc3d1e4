{{- $name := include "mesh.name" . }}
{{- $labels := .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
# Pods rather than endpoints, so that a pod is scraped all through its drain.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  {{- include "mesh.marks" (list . "node" (dict "labels" $labels)) | nindent 2 }}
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
  {{- include "mesh.marks" (list . "node" (dict "labels" $labels)) | nindent 2 }}
spec: {{- include "mesh.alerts" . | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  {{- include "mesh.marks" (list . "node" (dict "labels" (merge dict $labels (dict "grafana_dashboard" "1")))) | nindent 2 }}
data:
  triton-mesh.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}

{{/* files/alerts.yaml is plain, so that it also loads without Helm. This applies the values to it. */}}
{{- define "mesh.alerts" -}}
{{- $values := .Values.monitoring -}}
{{- $file := .Files.Get "files/alerts.yaml" | fromYaml -}}
{{- $unknown := $values.disabledAlerts | default list -}}
{{- range $group := $file.groups -}}
{{- $rules := list -}}
{{- range $rule := .rules -}}
{{- $unknown = without $unknown .alert -}}
{{- $_ := mergeOverwrite .labels ($values.alertLabels | default dict) -}}
{{- with $values.runbookUrl -}}
{{- $_ = set $rule.annotations "runbook_url" (replace "troubleshooting.md" . $rule.annotations.runbook_url) -}}
{{- end -}}
{{- if eq .alert "TritonMeshModelSlow" -}}
{{- $_ = set . "expr" (include "mesh.slowModels" (list .expr $values)) -}}
{{- end -}}
{{- if not (has .alert ($values.disabledAlerts | default list)) }}{{ $rules = append $rules . }}{{ end -}}
{{- end -}}
{{- $_ := set $group "rules" $rules -}}
{{- end -}}
{{- with $unknown }}{{ fail (printf "monitoring.disabledAlerts: there is no alert %s. files/alerts.yaml has their names." (first .)) }}{{ end -}}
{{ toYaml $file }}
{{- end }}

{{/* Takes (list EXPRESSION VALUES), and repeats the expression for each model that has its own limit. */}}
{{- define "mesh.slowModels" -}}
{{- $expression := first . -}}
{{- $others := list `model!=""` -}}
{{- range $model, $seconds := (last .).slowSecondsByModel -}}
{{- $others = append $others (printf "model!=%q" $model) -}}
{{ $expression | replace `model!=""` (printf "model=%q" $model) | replace "> 2.5" (print "> " $seconds) }}or
{{ end -}}
{{ $expression | replace `model!=""` (join ", " $others) | replace "> 2.5" (print "> " ((last .).slowSeconds | default 2.5)) }}
{{- end }}
