# Two nodes and an etcd, for a machine that cannot run `triton-mesh dev`. See docs/kubernetes.md.
name: triton-mesh

x-triton: &triton
  image: ${TRITON_IMAGE:-nvcr.io/nvidia/tritonserver:26.07-py3}
  command:
    - sh
    - -c
    - ls /opt/tritonserver/backends > /models/.backends; exec "$$@"  # The sidecar reads that list.
    - sh
    - tritonserver
    - --model-repository=/models
    - --model-control-mode=explicit
    - --strict-readiness=false
    - --grpc-address=127.0.0.1
    - --http-address=127.0.0.1
    - --metrics-address=127.0.0.1
  user: "1000:1000"
  # Without the threshold, glibc keeps most of what a backend frees at an unload.
  environment: {HOME: /tmp, MALLOC_MMAP_THRESHOLD_: "131072"}
  shm_size: 1gb

# Each sidecar depends on its Triton, so Compose stops the sidecar first and Triton outlives the drain.
x-sidecar: &sidecar
  build: {context: .., dockerfile: deploy/Dockerfile}
  environment:
    TRITON_MESH_ADMIN_TOKEN: ${TRITON_MESH_ADMIN_TOKEN:?set it to any secret text}
    TRITON_MESH_ETCD: http://etcd:2379
    TRITON_MESH_MODEL_DIR: /models
    TRITON_MESH_MEMORY: ${NODE_MEMORY:-2Gi}
    TRITON_MESH_PACKAGE_INDEX: ${PACKAGE_INDEX:-}
    TRITON_MESH_GPU_MEMORY: "0"
    TRITON_MESH_DRAIN_TIMEOUT: 30s
    TRITON_MESH_DRAIN_LINGER: 2s
  stop_grace_period: 47s  # The drain timeout, the linger and 15 s.

x-sources: &sources
  type: bind
  source: ${MODELS:-../examples/models}
  target: /sources
  read_only: true

services:
  etcd:
    image: gcr.io/etcd-development/etcd:v3.5.21
    command:
      - etcd
      - --data-dir=/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=10m
    volumes: ["etcd:/data"]

  # A sidecar shares its Triton's network, so its ports are published there.
  triton-1:
    <<: *triton
    ports: ["127.0.0.1:8033:8033", "127.0.0.1:8090:8090"]
    volumes: ["models-1:/models"]
  node-1:
    <<: *sidecar
    command: [run, --node-id=node-1, "--advertise=triton-1:8033"]
    network_mode: service:triton-1
    depends_on: [etcd, triton-1]
    volumes: ["models-1:/models", *sources]

  triton-2:
    <<: *triton
    ports: ["127.0.0.1:8034:8033", "127.0.0.1:8091:8090"]
    volumes: ["models-2:/models"]
  node-2:
    <<: *sidecar
    command: [run, --node-id=node-2, "--advertise=triton-2:8033"]
    network_mode: service:triton-2
    depends_on: [etcd, triton-2]
    volumes: ["models-2:/models", *sources]

volumes:
  etcd:
  models-1:
  models-2:
