# Two pods on one card, each with half of its memory.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: half
  labels:
    app: half
spec:
  replicas: 2
  selector:
    matchLabels:
      app: half
  template:
    metadata:
      labels:
        app: half
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: gpuyard.local/workload:dev
          command: [sh, -c, "nvidia-smi -L && exec sleep 2147483647"]
          resources:
            limits:
              nvidia.com/gpu: 0.5
---
# Pods of 3 GiB each, as written for gpushare.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: notebook
  labels:
    app: notebook
spec:
  replicas: 4
  selector:
    matchLabels:
      app: notebook
  template:
    metadata:
      labels:
        app: notebook
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: gpuyard.local/workload:dev
          command: [sh, -c, "nvidia-smi -L && exec sleep 2147483647"]
          resources:
            limits:
              aliyun.com/gpu-mem: 3
