{{- if (.Values.backup).enabled }}
{{- $backup := .Values.backup }}
{{- if not (and $backup.schedule $backup.keep) }}
{{- fail "The defaults under backup are missing. Use --reset-then-reuse-values in place of --reuse-values." }}
{{- else if not $backup.existingClaim }}
{{- fail "backup.enabled needs backup.existingClaim, the PersistentVolumeClaim that backups are written to." }}
{{- end }}
{{- $component := list . "backup" }}
{{- range $task := list "backup" "restore" }}
{{- $restores := eq $task "restore" }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "mesh.name" $ | trunc 44 | trimSuffix "-" }}-{{ $task }}
  {{- include "mesh.marks" $component | nindent 2 }}
spec:
  {{- if $restores }}
  # This is only a template for `kubectl create job --from`. February has no 31st.
  schedule: 0 0 31 2 *
  suspend: true
  {{- else }}
  schedule: {{ quote $backup.schedule }}
  {{- include "mesh.passedOn" (list $backup "timeZone") | indent 2 }}
  {{- end }}
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  jobTemplate:
    metadata: {{- include "mesh.marks" $component | nindent 6 }}
    spec:
      activeDeadlineSeconds: 1200
      backoffLimit: {{ ternary 0 2 $restores }}
      template:
        metadata: {{- include "mesh.podMetadata" (append $component $backup) | nindent 10 }}
        spec:
          automountServiceAccountToken: false
          restartPolicy: Never
          {{- include "mesh.podBasics" $ | nindent 10 }}
          {{- include "mesh.placement" (list $backup $.Values.pod.tolerations) | indent 10 }}
          containers:
            - name: {{ $task }}
              {{- include "mesh.image" $ | nindent 14 }}
              workingDir: /backups
              command:
                - sh
                - -euc
                - |
                  # A network policy can take some seconds to admit a new pod.
                  for _ in 1 2 3 4 5; do triton-mesh nodes > /dev/null && break; sleep 2; done
                  {{- $.Files.Get (printf "files/%s.sh" $task) | trim | nindent 18 }}
              env:
                - {name: FOLDER, value: {{ include "mesh.id" $ | quote }}}
                {{- if not $restores }}
                - {name: KEEP, value: {{ int $backup.keep | quote }}}
                {{- end }}
                - {name: TRITON_MESH_SERVER, value: "{{ include "mesh.name" $ }}:8033"}
                {{- include "mesh.credentials" $ | nindent 16 }}
              resources: {{- $backup.resources | default dict | toYaml | nindent 16 }}
              {{- include "mesh.confined" (list (dict "readOnlyRootFilesystem" true)) | nindent 14 }}
              volumeMounts:
                - {name: backups, mountPath: /backups, readOnly: {{ $restores }}}
                {{- if $.Values.tls.secret }}
                - {name: tls, mountPath: /etc/triton-mesh/tls, readOnly: true}
                {{- end }}
          volumes:
            - name: backups
              persistentVolumeClaim: {claimName: {{ quote $backup.existingClaim }}}
            {{- with $.Values.tls.secret }}
            - name: tls
              secret: {secretName: {{ quote . }}}
            {{- end }}
{{- end }}
{{- end }}
