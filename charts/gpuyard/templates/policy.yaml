apiVersion: gpuyard.io/v1alpha1
kind: GpuPolicy
metadata:
  name: default
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec: {{ .Values.policy | default dict | toJson }}
