{{/* Takes (list $ TEMPLATE), and includes that template once for the main pool and once for each of
`pools`. There, .Values has that pool's settings, .Pool its name and .Top the chart's own scope.
.Runtime is "triton" or "mlserver", and .Server the values under that key. .Where opens an error. */}}
{{- define "mesh.eachPool" -}}
{{- $top := first . -}}
{{- $template := last . -}}
{{- range $name := keys ($top.Values.pools | default dict) | sortAlpha | concat (list "") -}}
{{- $values := deepCopy $top.Values -}}
{{- if $name -}}
{{- $_ := set $values "autoscaling" (dict "minReplicas" 1) -}}
{{- $_ = set $values "replicas" 1 -}}
{{- range $section, $settings := get $top.Values.pools $name -}}
{{- if and (kindIs "map" $settings) (hasKey $values $section) -}}
{{- range $key, $value := $settings }}{{ $_ = set (get $values $section) $key $value }}{{ end -}}
{{- else }}{{ $_ = set $values $section $settings }}{{ end -}}
{{- end -}}
{{- end -}}
{{- $runtime := $values.runtime | default "triton" -}}
{{- $where := ternary "" (printf "pools.%s: " $name) (empty $name) -}}
{{- include $template (dict "Release" $top.Release "Chart" $top.Chart "Top" $top "Values" $values
  "Pool" $name "Runtime" $runtime "Server" (get $values $runtime) "Where" $where) -}}
{{- end -}}
{{- end }}

{{/* The main pool has the release's own name. */}}
{{- define "mesh.poolName" -}}
{{ include "mesh.name" . }}{{ with .Pool }}-{{ . }}{{ end }}
{{- end }}

{{/* Selects the nodes of every pool. It uses only labels that the main pool's pods have in every
release of the chart, so a Service keeps its endpoints through the upgrade that adds a pool. */}}
{{- define "mesh.everyNode" -}}
{{- $labels := include "mesh.selector" (list . "node") | fromYaml -}}
{{- omit $labels (ternary "" "app.kubernetes.io/name" (empty .Values.pools)) | toYaml -}}
{{- end }}

{{/* An entry of a NetworkPolicy's `from`. */}}
{{- define "mesh.poolAsPeer" }}
- podSelector:
    matchLabels: {{- include "mesh.selector" (list . "node") | nindent 6 }}
{{- end }}

{{/* These two are empty unless the chart's controller scales the pool. */}}
{{- define "mesh.scaledName" }}
{{- if include "mesh.scalesItself" . }}
- {{ include "mesh.poolName" . }}
{{- end }}
{{- end }}

{{- define "mesh.scalingArguments" }}
{{- $scaling := .Values.autoscaling }}
{{- if and .Pool (include "mesh.scalesItself" .) }}
- --scale-pool={{ .Pool }}:{{ include "mesh.poolName" . }}:{{ int $scaling.minReplicas }}:{{ int $scaling.maxReplicas }}
{{- else if include "mesh.scalesItself" . }}
- --scale={{ include "mesh.poolName" . }}
- --min-replicas={{ int $scaling.minReplicas }}
- --max-replicas={{ int $scaling.maxReplicas }}
{{- end }}
{{- end }}

{{- define "mesh.checkPool" -}}
{{- $scaling := .Values.autoscaling | default dict -}}
{{- $fewest := ternary $scaling.minReplicas .Values.replicas ($scaling.enabled | default false) -}}
{{- $other := ternary "mlserver" "triton" (eq .Runtime "triton") -}}
{{- if and (not .Values.rollingUpdate.surge) (eq (int $fewest) 1) -}}
{{- fail (print .Where "A single pod has nowhere to drain to. Set rollingUpdate.surge, or raise replicas.") -}}
{{- else if and (include "mesh.scalesItself" .) (gt (int $scaling.minReplicas) (int $scaling.maxReplicas)) -}}
{{- fail (print .Where "autoscaling.maxReplicas is missing, or below minReplicas.") -}}
{{- else if and .Pool (hasKey (get .Top.Values.pools .Pool) $other) -}}
{{- fail (printf "%sIt has settings for %s, but its runtime is %s. Add runtime: %s." .Where $other .Runtime $other) -}}
{{- else if not (get .Top.Values .Runtime) -}}
{{- fail (printf "The defaults under %s are missing. Use --reset-then-reuse-values in place of --reuse-values." .Runtime) -}}
{{- end -}}
{{- end }}
