# One whole card. On a cluster of your own, any glibc image with a shell will do: ubuntu, for one.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: whole-gpu
spec:
  selector:
    matchLabels:
      app: whole-gpu
  template:
    metadata:
      labels:
        app: whole-gpu
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: gpuyard.local/workload:dev
          command: [sh, -c, "nvidia-smi -L && exec sleep 2147483647"]
          resources:
            limits:
              nvidia.com/gpu: 1
