groups:
  - name: gpuyard
    rules:
      - alert: GpuFaulty
        expr: max by (node, gpu) (gpuyard_gpu_healthy) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.node }} is isolated; `kubectl gpuyard status` has the next step.
      - alert: GpuHot
        expr: max by (hostname, gpu) (DCGM_FI_DEV_GPU_TEMP) > 85
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.hostname }} is at {{ $value }} °C; check its cooling.
      - alert: GpuGrantedButIdle
        expr: max by (namespace, pod) (max_over_time(gpuyard_container_compute_used_ratio[5m])) < 0.01
        for: 2h
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has held a GPU for two hours without using it."
      - alert: GpuShareNearLimit
        expr: >-
          max by (namespace, pod, container)
          (gpuyard_container_memory_used_bytes{grant="share"} / gpuyard_container_memory_granted_bytes) > 0.95
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} holds {{ $value | humanizePercentage }} of its share of memory."
