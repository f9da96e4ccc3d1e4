{{- if include "mesh.hasController" . }}
{{- $mesh := include "mesh.name" . }}
{{- $name := printf "%s-controller" $mesh }}
{{- $controller := list . "controller" }}
{{- $scaling := .Values.autoscaling }}
{{- $scaled := include "mesh.eachPool" (list . "mesh.scaledName") | trim }}
{{- $modelMesh := .Values.service.modelMesh }}
{{- $elsewhere := .Values.controller.meshNamespace }}
{{- $meshNamespace := $elsewhere | default .Release.Namespace }}
{{- $host := printf "%s.%s" (ternary $modelMesh.name $mesh $modelMesh.enabled) $meshNamespace }}
{{- if and $elsewhere (not .Values.controller.tokenSecret) }}
{{- fail "controller.meshNamespace needs controller.tokenSecret, which holds an owner's token." }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  {{- include "mesh.marks" $controller | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  {{- include "mesh.marks" $controller | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if .Values.controller.enabled }}
  - apiGroups: [serving.kserve.io]
    resources: [inferenceservices, predictors]
    verbs: [get, list, watch]
  - apiGroups: [serving.kserve.io]
    resources: [inferenceservices/status, predictors/status]
    verbs: [patch]
  {{- end }}
  {{- if $scaled }}
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames: {{- $scaled | nindent 6 }}
    verbs: [get, patch]
  # To mark the pod that is to go. A Role cannot select pods by their labels.
  - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  {{- include "mesh.marks" $controller | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  {{- include "mesh.marks" $controller | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two with different settings would undo each other's work.
  selector:
    matchLabels: {{- include "mesh.selector" $controller | nindent 6 }}
  template:
    metadata: {{- include "mesh.podMetadata" (append $controller .Values.controller) | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "mesh.podBasics" . | nindent 6 }}
      {{- include "mesh.placement" (list (.Values.controller | default dict) .Values.pod.tolerations) | indent 6 }}
      containers:
        - name: controller
          {{- include "mesh.image" . | nindent 10 }}
          args:
            - controller
            - --server={{ $mesh }}{{ with $elsewhere }}.{{ . }}{{ end }}:8033
            - --metrics-listen=$(POD_IP):8090
            {{- if .Values.controller.enabled }}
            - --grpc-url=grpc://{{ $host }}:8033
            {{- if include "mesh.servesRest" . }}
            - --rest-url={{ ternary "http" "https" (empty .Values.tls.secret) }}://{{ $host }}:8008
            {{- end }}
            {{- with .Values.controller.owner }}
            - {{ printf "--owner=%s" . | quote }}
            {{- end }}
            {{- if .Values.controller.onDemand }}
            - --on-demand
            {{- end }}
            {{- else }}
            - --no-objects
            {{- end }}
            {{- if $scaled }}
            {{- include "mesh.eachPool" (list . "mesh.scalingArguments") | trim | nindent 12 }}
            - --up-after={{ int $scaling.upAfterSeconds }}s
            - --down-after={{ int $scaling.downAfterSeconds }}s
            {{- end }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- if .Values.controller.tokenSecret }}
            - name: TRITON_MESH_OWNER_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.controller.tokenSecret }}, key: owner-token}
            {{- include "mesh.clientTls" (list . $meshNamespace) | nindent 12 }}
            {{- else }}
            {{- include "mesh.credentials" . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8090}
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
          {{- include "mesh.confined" (list (dict "readOnlyRootFilesystem" true)) | nindent 10 }}
          {{- with .Values.tls.secret }}
          volumeMounts:
            - {name: tls, mountPath: /etc/triton-mesh/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ quote . }}}
          {{- end }}
{{- end }}
