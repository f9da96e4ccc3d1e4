{{/* Where the pods learn their zone. Takes the chart's own scope. */}}
{{- define "mesh.zoneFrom" -}}
{{- $labelsPods := semverCompare ">=1.35.0-0" .Capabilities.KubeVersion.Version -}}
{{ .Values.zoneFrom | default (ternary "podLabel" "endpointSlice" $labelsPods) }}
{{- end }}

{{/* The same for one pool. It is empty if the pool has no zone to learn. */}}
{{- define "mesh.poolZoneFrom" -}}
{{- $from := include "mesh.zoneFrom" .Top -}}
{{- if not (or (eq $from "none") (hasKey (.Values.sidecar.labels | default dict) "zone")) }}{{ $from }}{{ end -}}
{{- end }}

{{- define "mesh.zoneVolumes" -}}
{{- $from := include "mesh.poolZoneFrom" . -}}
{{- if eq $from "podLabel" }}
- name: mesh-zone
  downwardAPI:
    items:
      - path: zone
        fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}
{{- else if $from }}
- name: mesh-zone
  emptyDir: {}
- name: mesh-zone-token  # Only the init container mounts it.
  projected:
    sources:
      - serviceAccountToken: {path: token, expirationSeconds: 600}
      - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
{{- end }}
{{- end }}

{{- define "mesh.zoneFinder" -}}
{{- if eq (include "mesh.poolZoneFrom" .) "endpointSlice" }}
- name: find-zone
  {{- include "mesh.image" . | nindent 2 }}
  command: [python, -c, {{ .Top.Files.Get "files/zone.py" | toJson }}]
  args:
    - /apis/discovery.k8s.io/v1/namespaces/{{ .Release.Namespace }}/endpointslices?labelSelector=kubernetes.io/service-name={{ include "mesh.name" . }}
    - $(POD_UID)
    - /token
    - /zone/zone
  env:
    - name: POD_UID
      valueFrom:
        fieldRef: {fieldPath: metadata.uid}
  resources: {{- toYaml (.Values.sidecar.resources | default dict) | nindent 4 }}
  {{- include "mesh.confined" (list (dict "readOnlyRootFilesystem" true)) | nindent 2 }}
  volumeMounts:
    - {name: mesh-zone, mountPath: /zone}
    - {name: mesh-zone-token, mountPath: /token, readOnly: true}
{{- end }}
{{- end }}

{{/* It is empty unless the chart adds its own constraint over zones. */}}
{{- define "mesh.spreadsOverZones" -}}
{{- if not (or .Values.pod.topologySpreadConstraints (eq (include "mesh.zoneFrom" .Top) "none")) }}true{{ end -}}
{{- end }}

{{/* The pod's values, with one more affinity. The scheduler applies none of a pod's ScheduleAnyway
constraints to a Node that lacks the key of one. In a cluster with no zones, the constraint over
zones would therefore switch off the one over hosts, so the affinity keeps the pods apart there. */}}
{{- define "mesh.podWithAffinity" -}}
{{- $pod := deepCopy .Values.pod -}}
{{- if include "mesh.spreadsOverZones" . -}}
{{- $field := "preferredDuringSchedulingIgnoredDuringExecution" -}}
{{- $pool := dict "matchLabels" (include "mesh.selector" (list . "node") | fromYaml) -}}
{{- $apart := dict "weight" 50 "podAffinityTerm" (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $pool) -}}
{{- $affinity := $pod.affinity | default dict -}}
{{- $anti := $affinity.podAntiAffinity | default dict -}}
{{- $_ := set $anti $field (append (get $anti $field | default list) $apart) -}}
{{- $_ = set $pod "affinity" (set $affinity "podAntiAffinity" $anti) -}}
{{- end -}}
{{ toYaml $pod }}
{{- end }}
