# Each max drops the labels of the agent's own pod, so that a restart does not count a pod twice.
groups:
  - name: gpuyard-teams
    rules:
      - record: namespace:gpuyard_granted_gpus:sum
        expr: sum by (namespace) (max by (namespace, pod) (gpuyard_pod_granted_gpus))
      - record: namespace:gpuyard_used_gpus:rate5m
        expr: sum by (namespace) (rate(gpuyard_pod_used_gpu_seconds_total[5m]))
      # OpenCost bills by this name. Its own series count a share as 0, and it takes the mean of both, so drop those.
      - record: container_gpu_allocation
        expr: sum by (namespace, pod, container, node) (max by (namespace, pod, container, node, uuid) (gpuyard_container_granted_gpus))
