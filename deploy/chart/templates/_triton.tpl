{{- define "mesh.triton" -}}
name: triton
{{ include "mesh.pulled" (list .Server.image .Server) }}
args:
  - sh
  - -c
  - |
    umask 002  # The sidecar must be able to delete what a model writes to its folder.
    {{- include "mesh.keepsOutput" . | nindent 4 }}
    export PYTHONUNBUFFERED="${PYTHONUNBUFFERED-1}"  # Or what a model prints would be held back.
    {{- if .Values.triton.tcmalloc }}
    for library in /usr/lib/*/libtcmalloc.so.4; do
      if [ -e "$library" ]; then export LD_PRELOAD="${LD_PRELOAD-$library}"; fi
    done
    export TCMALLOC_AGGRESSIVE_DECOMMIT="${TCMALLOC_AGGRESSIVE_DECOMMIT-true}"
    export MALLOC_MMAP_THRESHOLD_="${MALLOC_MMAP_THRESHOLD_-131072}"  # The same, for glibc.
    {{- end }}
    {{- if include "mesh.mayHaveSeveralGpus" . }}
    export TRTLLM_ORCHESTRATOR="${TRTLLM_ORCHESTRATOR-1}"  # Or TensorRT-LLM needs mpirun to span them.
    {{- end }}
    # The sidecar can see neither this image's backends nor this environment.
    { ls {{ include "mesh.backendFolder" . | squote }}; echo "TRTLLM_ORCHESTRATOR=${TRTLLM_ORCHESTRATOR-}"; } > /models/.backends
    {{- include "mesh.runsServer" `"$@"` | nindent 4 }}
  - sh
  - tritonserver
  - --model-repository=/models
  - --model-control-mode=explicit
  - --strict-readiness=false
  # Triton's ports check nothing, so only this pod may reach them.
  - --http-address=127.0.0.1
  - --http-port=8000
  - --grpc-address=127.0.0.1
  - --grpc-port=8001
  - --metrics-address=127.0.0.1
  - --metrics-port=8002
  {{- range .Values.triton.extraArgs }}
  - {{ quote . }}
  {{- end }}
env:
  - {name: HOME, value: /tmp}
  {{- if not (include "mesh.hasGpu" .) }}
  # The image's own setting would show it every GPU of the host.
  - {name: NVIDIA_VISIBLE_DEVICES, value: void}
  {{- end }}
  {{- with .Values.triton.env }}{{ toYaml . | nindent 2 }}{{ end }}
{{- include "mesh.passedOn" (list .Server "envFrom") }}
{{ include "mesh.awaitsDrain" . }}
# An httpGet probe would go to the pod's address, where Triton does not listen.
startupProbe:
  exec:
    command: [curl, -fsS, --noproxy, "*", --max-time, "5", "http://127.0.0.1:8000/v2/health/live"]
  timeoutSeconds: 6
  periodSeconds: 2
  failureThreshold: 150
livenessProbe:
  # It also fails when the sidecar asks for a new Triton, but not when the sidecar is down.
  exec:
    command:
      - sh
      - -c
      - >-
        curl -fsS --noproxy '*' --max-time 5 http://127.0.0.1:8000/v2/health/live &&
        test "$(curl -s --noproxy '*' --max-time 2 -o /dev/null -w '%{http_code}'
        http://127.0.0.1:8090/restart)" != 503
  timeoutSeconds: 8
  periodSeconds: 10
  failureThreshold: 3
  terminationGracePeriodSeconds: 10  # A hung Triton has nothing to drain.
resources: {{- toYaml .Values.triton.resources | nindent 2 }}
{{ include "mesh.confined" (list .Server.securityContext) }}
volumeMounts:
  - {name: models, mountPath: /models}
  - {name: server-output, mountPath: /var/log/triton-mesh}
  - {name: shm, mountPath: /dev/shm}
  {{- with .Values.triton.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "mesh.backendFolder" -}}
{{- $given := regexFindAll "--backend-directory[= ][^ ]+" (join " " .Values.triton.extraArgs) -1 -}}
{{ last $given | default "--backend-directory=/opt/tritonserver/backends" | substr 20 -1 }}
{{- end }}
