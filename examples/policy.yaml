# For an install from the plain manifest, which has no policy.
apiVersion: gpuyard.io/v1alpha1
kind: GpuPolicy
metadata:
  name: default
spec:
  driver:
    enabled: true
    version: 595.91.07
  scheduling:
    wholeGpus: true
