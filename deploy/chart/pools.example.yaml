# One mesh with three of NVIDIA's images and MLServer. Each model goes to a pool that can serve it.

# The main pool: ONNX, PyTorch and Python models on CPUs.
replicas: 2
triton:
  image: nvcr.io/nvidia/tritonserver:26.07-py3
sidecar:
  labels: {pool: cpu}  # Every image runs Python. `node_labels: {pool: cpu}` keeps a model here.

pools:
  classical:  # scikit-learn, XGBoost, LightGBM and MLflow models.
    runtime: mlserver
    autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 6}
    mlserver:
      parallelWorkers: 2
      resources:
        requests: {cpu: "2"}
        limits: {memory: 8Gi}
    sidecar:
      labels: {pool: classical}

  vllm:
    autoscaling: {enabled: true, minReplicas: 1, maxReplicas: 4}
    drain: {timeoutSeconds: 900}  # A language model takes minutes to load elsewhere.
    triton:
      image: nvcr.io/nvidia/tritonserver:26.07-vllm-python-py3
      resources:
        requests: {cpu: "4"}
        limits: {memory: 32Gi, nvidia.com/gpu: 1}
    sidecar:
      labels: {pool: vllm}
    pod:
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]

  trtllm:
    replicas: 1
    drain: {timeoutSeconds: 900}
    triton:
      image: nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3
      resources:
        requests: {cpu: "8"}
        limits: {memory: 128Gi, nvidia.com/gpu: 2}
      sharedMemory: 8Gi  # The workers of a model on several GPUs talk through it.
    sidecar:
      labels: {pool: trtllm}
    pod:
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
