# More than any one T4 has. It stays Pending and says why, however much room the node has in all.
apiVersion: v1
kind: Pod
metadata:
  name: too-large
spec:
  containers:
    - name: main
      image: gpuyard.local/workload:dev
      resources:
        limits:
          gpuyard.io/gpu-memory: 16384
