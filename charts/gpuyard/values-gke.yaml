# For GKE Standard. NOT VERIFIED: written from its documentation.
# Create the pools with the label gke-no-default-nvidia-gpu-device-plugin=true and gpu-driver-version=disabled,
# and run Google's driver installer. On a private cluster, let the control plane reach the nodes' port 8443.
priorityQuota: true
driverRoot: /home/kubernetes/bin/nvidia
# Container-Optimized OS mounts /var without exec.
stateDir: /home/kubernetes/bin/gpuyard
policy:
  driver:
    enabled: false
