apiVersion: v2
name: gpuyard
description: NVIDIA GPUs on Kubernetes, in one binary
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.26.0-0"
