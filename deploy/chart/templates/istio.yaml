{{- include "mesh.eachPool" (list . "mesh.peerAuthentication") }}

{{- define "mesh.peerAuthentication" }}
{{- if (.Values.istio).enabled }}
{{- $node := list . "node" }}
---
# Istio gives no mutual TLS to a call made to a pod's own address, as those between peers are, and
# the kubelet's to /prestop. Clients that call a Service still get it.
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata:
  name: {{ include "mesh.poolName" . }}
  {{- include "mesh.marks" $node | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "mesh.selector" $node | nindent 6 }}
  portLevelMtls:
    "8033": {mode: PERMISSIVE}
    "8090": {mode: PERMISSIVE}
{{- end }}
{{- end }}
