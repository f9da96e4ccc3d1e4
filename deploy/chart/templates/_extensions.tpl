{{/* What users add to the chart's objects, pods and containers. Values that an upgrade reuses may
lack any of these keys. */}}

{{/* An object's labels and annotations. Takes (list $ COMPONENT), and optionally a dict with more
`labels` or `annotations`. The chart's own labels win, so no value can change what a selector finds. */}}
{{- define "mesh.marks" -}}
{{- $top := first . -}}
{{- $more := ternary (last .) dict (eq (len .) 3) -}}
{{- $labels := include "mesh.selector" (slice . 0 2) | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" $top.Chart.AppVersion -}}
{{- $_ = set $labels "app.kubernetes.io/managed-by" $top.Release.Service -}}
labels: {{- merge $labels ($more.labels | default dict) ($top.Values.commonLabels | default dict) | toYaml | nindent 2 }}
{{- with merge dict ($more.annotations | default dict) ($top.Values.commonAnnotations | default dict) }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The same for a pod, which has no version: a new one would restart the bundled etcd. */}}
{{- define "mesh.podMarks" -}}
{{- $values := (first .).Values -}}
{{- $own := include "mesh.selector" (initial .) | fromYaml -}}
labels: {{- merge $own ((last .).labels | default dict) ($values.commonLabels | default dict) | toYaml | nindent 2 }}
{{- with merge dict ((last .).annotations | default dict) ($values.commonAnnotations | default dict) }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* For the pods beside the nodes. Takes (list $ COMPONENT VALUES). They get no proxy from Istio,
which would keep a Job from ending and stand between etcd and a draining pod. */}}
{{- define "mesh.podMetadata" -}}
{{- $istio := ternary (dict "sidecar.istio.io/inject" "false") dict (((first .).Values.istio).enabled | default false) -}}
{{- $labels := merge dict ((last .).podLabels | default dict) $istio -}}
{{- include "mesh.podMarks" (append (initial .) (dict "labels" $labels "annotations" (last .).podAnnotations)) -}}
{{- end }}

{{/* Takes (list VALUES KEY...), and writes those of the keys that are set as fields of the same name. */}}
{{- define "mesh.passedOn" -}}
{{- $values := first . -}}
{{- range $field := rest . }}
{{- with get $values $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* Where a pod beside the nodes runs. Takes (list VALUES TOLERATIONS), with those that it has by default. */}}
{{- define "mesh.placement" -}}
{{- $values := merge dict (first .) (dict "tolerations" (last .)) -}}
{{- include "mesh.passedOn" (list $values "nodeSelector" "tolerations" "affinity" "priorityClassName") -}}
{{- end }}

{{/* Takes (list IMAGE VALUES). */}}
{{- define "mesh.pulled" -}}
image: {{ first . | quote }}
{{- include "mesh.passedOn" (list (last .) "imagePullPolicy") }}
{{- end }}

{{/* A container's security context. Takes (list GIVEN DEFAULTS), where each given field replaces a default. */}}
{{- define "mesh.confined" -}}
{{- $context := dict "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) -}}
{{- range reverse . }}
{{- range $field, $value := . }}{{ $_ := set $context $field $value }}{{ end }}
{{- end -}}
securityContext: {{- toYaml $context | nindent 2 }}
{{- end }}

{{/* Takes a list of a user's containers. One with no security context gets the chart's, so that the
pod still meets the restricted standard. */}}
{{- define "mesh.addedContainers" -}}
{{- range . }}
- {{ merge dict . (ternary dict (include "mesh.confined" list | fromYaml) (hasKey . "securityContext")) | toYaml | indent 2 | trim }}
{{- end }}
{{- end }}

{{/* The user's constraints, or else one over zones, and one over hosts unless they have that. One with
no selector gets this pool's, in which pods on their way out do not count. */}}
{{- define "mesh.spread" -}}
{{- $constraints := .Values.pod.topologySpreadConstraints | default list -}}
{{- if include "mesh.spreadsOverZones" . -}}
{{- $constraints = list (dict "topologyKey" "topology.kubernetes.io/zone" "nodeTaintsPolicy" "Honor") -}}
{{- end -}}
{{- $keys := list -}}
{{- range $constraints }}{{ $keys = append $keys .topologyKey }}{{ end -}}
{{- if not (has "kubernetes.io/hostname" $keys) -}}
{{- $constraints = prepend $constraints (dict "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" .Values.pod.spread "nodeTaintsPolicy" "Honor") -}}
{{- end -}}
{{- $pool := dict "matchLabels" (include "mesh.selector" (list . "node") | fromYaml) -}}
{{- range $constraints }}
{{- $selecting := ternary dict (dict "labelSelector" $pool "matchLabelKeys" (list "pod-template-hash")) (hasKey . "labelSelector") }}
- {{ merge dict . $selecting (dict "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway") | toYaml | indent 2 | trim }}
{{- end }}
{{- end }}
