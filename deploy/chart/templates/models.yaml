{{- include "mesh.checkModels" . }}
{{- $name := include "mesh.name" . }}
{{- $apply := list . "apply" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-models
  {{- include "mesh.marks" $apply | nindent 2 }}
data:
  models.yaml: | {{- .Values.models | default list | toYaml | nindent 4 }}
    {{- if and .Values.models (not (include "mesh.modelNames" .)) }}
    --- # No model is wanted.
    []
    {{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-apply
  {{- include "mesh.marks" (append $apply (dict "annotations" (include "mesh.applyHook" . | fromYaml))) | nindent 2 }}
spec:
  activeDeadlineSeconds: {{ int .Values.apply.timeoutSeconds }}
  backoffLimit: 3
  ttlSecondsAfterFinished: 86400
  template:
    metadata: {{- include "mesh.podMetadata" (append $apply .Values.apply) | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      restartPolicy: Never
      {{- include "mesh.podBasics" . | nindent 6 }}
      {{- include "mesh.placement" (list .Values.apply .Values.pod.tolerations) | indent 6 }}
      containers:
        - name: apply
          {{- include "mesh.image" . | nindent 10 }}
          # Helm starts this as soon as the Deployment exists, long before a sidecar answers.
          command:
            - sh
            - -c
            - |
              until triton-mesh nodes; do sleep 1; done
              {{- if not .Values.apply.wait }}
              # A model is deleted only once the listed ones serve, as one of them may replace it.
              # A dry run that shows nothing has failed, and rules no deletion out.
              case "$(triton-mesh "$@" --dry-run --json 2>/dev/null)" in
                *'"outcome": "deleted"'* | *'"changes": []'* | "") set -- "$@" --wait ;;
              esac
              {{- end }}
              exec triton-mesh "$@"
            - sh
          args:
            - apply
            - --file=/etc/triton-mesh/models/models.yaml
            - --owner=helm.{{ .Release.Namespace }}.{{ .Release.Name }}
            - --prune
            {{- if .Values.apply.wait }}
            - --wait
            {{- end }}
          env:
            - {name: TRITON_MESH_SERVER, value: "{{ $name }}:8033"}
            {{- include "mesh.credentials" . | nindent 12 }}
          resources: {{- .Values.apply.resources | default (dict "requests" (dict "cpu" "100m" "memory" "128Mi") "limits" (dict "memory" "512Mi")) | toYaml | nindent 12 }}
          {{- include "mesh.confined" (list (dict "readOnlyRootFilesystem" true)) | nindent 10 }}
          volumeMounts:
            - {name: list, mountPath: /etc/triton-mesh/models, readOnly: true}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/triton-mesh/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: list
          configMap: {name: {{ $name }}-models}
        {{- with .Values.tls.secret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}

{{- define "mesh.applyHook" -}}
# An upgrade that lists no model may still have some to prune. An install has none.
helm.sh/hook: {{ if .Values.models }}post-install,{{ end }}post-upgrade,post-rollback
# An uninstall leaves hooks behind, so it goes as it ends. Helm first prints why it has failed.
helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
helm.sh/hook-output-log-policy: hook-failed
{{- end }}

{{- define "mesh.modelNames" -}}
{{- range .Values.models }}{{ if not .kind }}{{ .name }} {{ end }}{{ end -}}
{{- end }}

{{/* values.schema.json checks each field. These rules relate one field to another, which it cannot. */}}
{{- define "mesh.checkModels" -}}
{{- $names := dict -}}
{{- $owners := dict -}}
{{- range $index, $_ := .Values.models -}}
{{- if and .kind (hasKey $owners .name) -}}
{{- fail (printf "models[%d] (%s): name: models[%d] has it too. Rename or remove one." $index .name (get $owners .name)) -}}
{{- else if .kind }}{{ $_ := set $owners .name $index }}{{ end -}}
{{- end -}}
{{- $release := printf "helm.%s.%s" .Release.Namespace .Release.Name -}}
{{- range $index, $model := .Values.models -}}
{{- if not .kind -}}
{{- $copies := ternary .copies dict (kindIs "map" .copies) -}}
{{- $share := dict -}}
{{- range list "canary" "shadow" }}{{ $_ := dig . 0 ($model.rollout | default dict) | toString | trimSuffix "%" | trim | float64 | set $share . }}{{ end -}}
{{- $why := "" -}}
{{- if hasKey $names .name -}}
{{- $why = printf "name: models[%d] has it too. Rename or remove one." (get $names .name) -}}
{{- else if and (hasKey $owners (toString .owner)) (ne (toString .owner) $release) -}}
{{- $why = printf "owner: the chart's models belong to %s, so the limits of %v would not apply. Give the Owner that name, or apply the model outside the chart." $release .owner -}}
{{- else if and $copies.max (lt (float64 $copies.max) (float64 $copies.min)) -}}
{{- $why = "copies.max: it is below copies.min. Raise it, or leave it out for no limit." -}}
{{- else if and $share.canary $share.shadow -}}
{{- $why = "rollout.shadow: a shadow takes no callers, and a canary does. Keep one." -}}
{{- else if and (eq (toString .gpus) "0") (regexMatch "^[0.]*[1-9]" (toString .gpu_memory)) -}}
{{- $why = "gpus: 0 says that it needs no GPU, but gpu_memory is set. Remove one." -}}
{{- else if and .engine (not (has (.format | default "" | lower | trim) (list "" "vllm"))) -}}
{{- $why = printf "engine: only vLLM takes it, and format is %s. Remove one." .format -}}
{{- else if not (or .storage_key (regexMatch "^/|^[A-Za-z][A-Za-z0-9+.-]*:/" .source)) -}}
{{- $why = "source: a relative path leads nowhere in a pod. Give a URL, an absolute path or a storage_key." -}}
{{- end -}}
{{- if $why }}{{ fail (printf "models[%d] (%s): %s" $index .name $why) }}{{ end -}}
{{- $_ := set $names .name $index -}}
{{- end -}}
{{- end -}}
{{- end }}
