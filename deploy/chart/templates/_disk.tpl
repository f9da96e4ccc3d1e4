{{/* The model folder's size, and what follows from it.

The kubelet evicts a pod, with no drain, when an emptyDir outgrows its sizeLimit or the pod outgrows
the sum of its containers' limits on ephemeral storage. The file system shows neither bound, so the
sidecar is told. */}}

{{/* What a pod may need besides its model folder, for logs, /tmp and the server's own root. */}}
{{- define "mesh.otherDiskBytes" }}1073741824{{ end }}

{{- define "mesh.modelVolume" -}}
{{- $volume := .Values.storage.modelFolder | default (dict "emptyDir" dict) | deepCopy -}}
{{- if and .Values.storage.diskLimit (hasKey $volume "emptyDir") -}}
{{- $_ := set $volume "emptyDir" (merge (dict "sizeLimit" .Values.storage.diskLimit) ($volume.emptyDir | default dict)) -}}
{{- end -}}
{{ toYaml $volume }}
{{- end }}

{{/* Empty unless the kubelet counts the model folder as ephemeral storage. */}}
{{- define "mesh.isOnTheHostsDisk" -}}
{{- $volume := include "mesh.modelVolume" . | fromYaml -}}
{{- if and (hasKey $volume "emptyDir") (not ($volume.emptyDir).medium) }}yes{{ end -}}
{{- end }}

{{/* Takes (list $ KIND), and sums the containers' "limits" or "requests" of ephemeral storage.
Kubernetes takes a limit with no request for a request. */}}
{{- define "mesh.ephemeralBytes" -}}
{{- $top := first . -}}
{{- $kind := last . -}}
{{- $bytes := 0 -}}
{{- range concat (list $top.Server $top.Values.sidecar) ($top.Values.pod.extraContainers | default list) -}}
{{- $bytes = dig "resources" $kind "ephemeral-storage" (dig "resources" "limits" "ephemeral-storage" 0 .) . | include "mesh.bytes" | add $bytes -}}
{{- end -}}
{{ $bytes }}
{{- end }}

{{/* Refuses a storage.diskLimit that the volume or the pod's limits do not allow. */}}
{{- define "mesh.checkDiskLimit" -}}
{{- $given := include "mesh.bytes" .Values.storage.diskLimit | int64 -}}
{{- $folder := .Values.storage.modelFolder | default dict -}}
{{- $size := ($folder.emptyDir).sizeLimit | default (dig "ephemeral" "volumeClaimTemplate" "spec" "resources" "requests" "storage" 0 $folder) -}}
{{- $bounds := dict "the size of storage.modelFolder" (include "mesh.bytes" $size | int64) -}}
{{- $pod := include "mesh.ephemeralBytes" (list . "limits") | int64 -}}
{{- if include "mesh.isOnTheHostsDisk" . -}}
{{- $left := sub $pod (min (include "mesh.otherDiskBytes" .) (div $pod 2)) -}}
{{- $_ := set $bounds "the containers' limits on ephemeral-storage, less 1Gi for logs and /tmp" $left -}}
{{- end -}}
{{- range $what, $bytes := $bounds -}}
{{- if and $bytes (lt $bytes $given) -}}
{{- fail (printf "%sstorage.diskLimit is more than %s. Lower it, or raise or remove the other." $.Where $what) -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* The size of the model folder past which the kubelet evicts the pod, or 0 if there is none. */}}
{{- define "mesh.evictionBytes" -}}
{{- $volume := ((.Values.storage.modelFolder).emptyDir).sizeLimit | default 0 | include "mesh.bytes" | int64 -}}
{{- $pod := ternary (include "mesh.ephemeralBytes" (list . "limits") | int64) 0 (eq (include "mesh.isOnTheHostsDisk" .) "yes") -}}
{{ min ($volume | default $pod) ($pod | default $volume) }}
{{- end }}

{{/* A tenth of storage.diskLimit is left for what models write. Without that value, the sidecar
refuses only the loads that would certainly get the pod evicted. */}}
{{- define "mesh.diskFlags" -}}
{{- $bytes := include "mesh.evictionBytes" . -}}
{{- if .Values.storage.diskLimit -}}
{{- include "mesh.checkDiskLimit" . -}}
{{- $bytes = div (mul (include "mesh.bytes" .Values.storage.diskLimit) 9) 10 -}}
{{- end -}}
{{- with div $bytes 1048576 }}
- --disk-limit={{ . }}Mi
{{- end }}
{{- end }}

{{/* With storage.diskLimit, the pod requests that much, so that the scheduler finds a host that has
it. A pod within its request is also the last to be evicted from a host whose disk is full. */}}
{{- define "mesh.sidecarResources" -}}
{{- $resources := .Values.sidecar.resources | default dict | deepCopy -}}
{{- if and .Values.storage.diskLimit (include "mesh.isOnTheHostsDisk" .) -}}
{{- $wanted := add (include "mesh.bytes" .Values.storage.diskLimit) (include "mesh.otherDiskBytes" .) -}}
{{- $lacking := sub $wanted (include "mesh.ephemeralBytes" (list . "requests")) -}}
{{- $limit := dig "limits" "ephemeral-storage" 0 $resources | include "mesh.bytes" | int64 -}}
{{- $bytes := dig "requests" "ephemeral-storage" $limit $resources | include "mesh.bytes" | add $lacking -}}
{{- if gt $lacking 0 -}}
{{- $request := printf "%dMi" (div (min $bytes ($limit | default $bytes)) 1048576) -}}
{{- $resources = mergeOverwrite $resources (dict "requests" (dict "ephemeral-storage" $request)) -}}
{{- end -}}
{{- end -}}
{{ toYaml $resources }}
{{- end }}
