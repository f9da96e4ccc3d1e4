{{- define "mesh.networkPolicy" }}
{{- $node := list . "node" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "mesh.poolName" . }}
  {{- include "mesh.marks" $node | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "mesh.selector" $node | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- include "mesh.eachPool" (list .Top "mesh.poolAsPeer") | trim | nindent 8 }}
        - podSelector:
            matchLabels: {{- include "mesh.selector" (list . "apply") | nindent 14 }}
        {{- if include "mesh.hasController" .Top }}
        - podSelector:
            matchLabels: {{- include "mesh.selector" (list . "controller") | nindent 14 }}
        {{- end }}
        {{- if (.Values.backup).enabled }}
        - podSelector:
            matchLabels: {{- include "mesh.selector" (list . "backup") | nindent 14 }}
        {{- end }}
      ports: [{port: 8033}]
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- with .Values.networkPolicy.clients }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 8033}{{ if include "mesh.servesRest" $ }}, {port: 8008}{{ end }}]
    {{- end }}
    {{- with .Values.networkPolicy.observers }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 8090}]
    {{- end }}
    {{- with .Values.networkPolicy.extraIngress }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- include "mesh.eachPool" (list . "mesh.networkPolicy") }}
{{- if not .Values.etcd.endpoints }}
---
# Whoever can write to etcd can run code on the nodes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "mesh.name" . }}-etcd
  {{- include "mesh.marks" (list . "etcd") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "mesh.selector" (list . "etcd") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- include "mesh.eachPool" (list . "mesh.poolAsPeer") | trim | nindent 8 }}
      ports: [{port: 2379}]
{{- end }}
{{- end }}
