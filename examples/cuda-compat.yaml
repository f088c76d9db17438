# An image whose ld.so.cache lists an older libcuda than the node's, as vLLM's does.
apiVersion: v1
kind: Pod
metadata:
  name: vllm-whole
  labels: { app: vllm-whole }
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: gpuyard.local/workload:vllm
      command: [sh, -ec, "ldconfig -p | grep libcuda.so.1; cuda-client"]
      resources:
        limits: { nvidia.com/gpu: 1 }
---
apiVersion: v1
kind: Pod
metadata:
  name: vllm-shared
  labels: { app: vllm-shared }
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: gpuyard.local/workload:vllm
      command: [sh, -ec, "ldconfig -p | grep libcuda.so.1; cuda-client"]
      resources:
        limits: { gpuyard.io/gpu-memory: 2048 }
