{{- define "mesh.mlserver" -}}
name: mlserver
{{ include "mesh.pulled" (list .Server.image .Server) }}
command:
  - sh
  - -c
  - |
    umask 002  # The sidecar must be able to delete what a model writes to its folder.
    rm -rf /tmp/mlserver  # After a restart, it may hold an environment that is half unpacked.
    {{- include "mesh.keepsOutput" . | nindent 4 }}
    {{- include "mesh.runsServer" "mlserver start /models" | nindent 4 }}
workingDir: /tmp
env:
  # MLServer's ports check nothing, so only this pod may reach them.
  - {name: MLSERVER_HOST, value: 127.0.0.1}
  - {name: MLSERVER_HTTP_PORT, value: "8080"}
  - {name: MLSERVER_GRPC_PORT, value: "8081"}
  - {name: MLSERVER_METRICS_PORT, value: "8082"}
  - {name: MLSERVER_PARALLEL_WORKERS, value: {{ int .Server.parallelWorkers | quote }}}
  - {name: MLSERVER_LOAD_MODELS_AT_STARTUP, value: "false"}
  {{- $given := list }}
  {{- range .Server.env }}{{ $given = append $given .name }}{{ end }}
  {{- range $name, $value := include "mesh.mlserverDefaults" . | fromYaml }}
  {{- if not (has $name $given) }}
  - {name: {{ $name }}, value: {{ quote $value }}}
  {{- end }}
  {{- end }}
  {{- with .Server.env }}{{ toYaml . | nindent 2 }}{{ end }}
{{- include "mesh.passedOn" (list .Server "envFrom") }}
{{ include "mesh.awaitsDrain" . }}
# An httpGet probe would go to the pod's address, where MLServer does not listen.
startupProbe:
  exec:
    command: [python, -I, -S, -c, {{ include "mesh.mlserverProbe" . | quote }}]
  timeoutSeconds: 10
  periodSeconds: 2
  failureThreshold: 150
livenessProbe:
  exec:
    command: [python, -I, -S, -c, {{ include "mesh.mlserverProbe" . | quote }}, /restart]
  timeoutSeconds: 10
  periodSeconds: 10
  failureThreshold: 3
  terminationGracePeriodSeconds: 10  # A hung MLServer has nothing to drain.
resources: {{- toYaml .Server.resources | nindent 2 }}
{{ include "mesh.confined" (list .Server.securityContext (dict "readOnlyRootFilesystem" true)) }}
volumeMounts:
  - {name: models, mountPath: /models}
  - {name: server-output, mountPath: /var/log/triton-mesh}
  - {name: scratch, mountPath: /tmp}
  {{- with .Server.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{/* The variables that mlserver.env may replace. */}}
{{- define "mesh.mlserverDefaults" -}}
MLSERVER_GRPC_MAX_MESSAGE_LENGTH: "-1"
MLSERVER_DEBUG: "false"
MLSERVER_METRICS_DIR: /tmp/mlserver/metrics
MLSERVER_ENVIRONMENTS_DIR: /tmp/mlserver/environments
HOME: /tmp
# Seldon's image has these two on its root, which is read-only here.
HF_HOME: /tmp/.cache
NUMBA_CACHE_DIR: /tmp/.cache
PYTHONUNBUFFERED: "1"
MLFLOW_DISABLE_TELEMETRY: "true"
DO_NOT_TRACK: "true"
{{- end }}

{{/* An image of MLServer has Python, but may lack curl. With the argument /restart, this also
fails when the sidecar asks for a new MLServer, but not when the sidecar is down. */}}
{{- define "mesh.mlserverProbe" -}}
import http.client, sys
def status(port, path, timeout):
    try:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)
        connection.request("GET", path)
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return 0
if status(8080, "/v2/health/live", 5) != 200:
    sys.exit("MLServer does not answer")
if sys.argv[1:] and status(8090, sys.argv[1], 2) == 503:
    sys.exit("the sidecar asks for a new MLServer")
{{- end }}
