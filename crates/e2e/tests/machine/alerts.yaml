rule_files: [../../../../charts/gpuyard/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'gpuyard_gpu_healthy{node="a",gpu="0"}', values: 1 0x200 }
      - { series: 'gpuyard_gpu_healthy{node="a",gpu="1"}', values: 1 0 1x200 }
      - { series: 'DCGM_FI_DEV_GPU_TEMP{hostname="a",gpu="0"}', values: 90x200 }
      - { series: 'DCGM_FI_DEV_GPU_TEMP{hostname="a",gpu="1"}', values: 80x200 }
      - { series: 'gpuyard_container_compute_used_ratio{namespace="ml",pod="asleep"}', values: 0x200 }
      - { series: 'gpuyard_container_compute_used_ratio{namespace="ml",pod="bursty"}', values: 0x60 0.5 0x140 }
      - { series: 'gpuyard_container_memory_used_bytes{namespace="ml",pod="full",grant="share"}', values: 97x200 }
      - { series: 'gpuyard_container_memory_granted_bytes{namespace="ml",pod="full",grant="share"}', values: 100x200 }
      - { series: 'gpuyard_container_memory_used_bytes{namespace="ml",pod="alone",grant="whole"}', values: 97x200 }
      - { series: 'gpuyard_container_memory_granted_bytes{namespace="ml",pod="alone",grant="whole"}', values: 100x200 }
    alert_rule_test:
      - { alertname: GpuFaulty, eval_time: 2m }
      - alertname: GpuFaulty
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, node: a, gpu: "0" }
            exp_annotations: { summary: "GPU 0 of a is isolated; `kubectl gpuyard status` has the next step." }
      - alertname: GpuHot
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, hostname: a, gpu: "0" }
            exp_annotations: { summary: "GPU 0 of a is at 90 °C; check its cooling." }
      - alertname: GpuGrantedButIdle
        eval_time: 130m
        exp_alerts:
          - exp_labels: { severity: info, namespace: ml, pod: asleep }
            exp_annotations: { summary: ml/asleep has held a GPU for two hours without using it. }
      - alertname: GpuShareNearLimit
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, namespace: ml, pod: full }
            exp_annotations: { summary: ml/full holds 97% of its share of memory. }
