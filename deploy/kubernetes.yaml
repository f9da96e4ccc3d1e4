# Three nodes, wired for the drain. It has not been run on a cluster.
# It expects an etcd at etcd:2379, the image from Dockerfile, and an admin token:
#   kubectl create secret generic triton-mesh --from-literal=admin-token="$(openssl rand -hex 24)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-mesh
spec:
  replicas: 3
  # A Deployment does not wait for a terminating pod, so this paces a rolling update.
  minReadySeconds: 130
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: triton-mesh}
  template:
    metadata:
      labels: {app: triton-mesh}
    spec:
      terminationGracePeriodSeconds: 130  # --drain-timeout + --drain-linger + 15
      enableServiceLinks: false  # They would be named like the sidecar's own variables.
      securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: triton
          image: nvcr.io/nvidia/tritonserver:24.10-py3
          command:
            - tritonserver
            - --model-repository=/models
            - --model-control-mode=explicit
            - --strict-readiness=false
            - --grpc-address=127.0.0.1
            - --http-address=127.0.0.1
            - --metrics-address=127.0.0.1
          lifecycle:
            preStop:  # Triton is signalled only when the sidecar has drained.
              httpGet: {path: /prestop, port: 8090}
          resources:
            limits: {memory: 16Gi}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
        - name: sidecar
          image: triton-mesh
          args: [run, --model-dir=/models, "--etcd=http://etcd:2379", --memory=13Gi]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: TRITON_MESH_ADVERTISE
              value: $(POD_IP):8033
            - name: TRITON_MESH_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: triton-mesh, key: admin-token}}
          ports:
            - {name: grpc, containerPort: 8033}
            - {name: http, containerPort: 8090}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: triton-mesh
spec:
  selector: {app: triton-mesh}
  ports:
    - {name: grpc, port: 8033, targetPort: grpc}
