# For GKE Standard. NOT VERIFIED: written from its documentation.
# Create the pools with the label gke-no-default-nvidia-gpu-device-plugin=true and gpu-driver-version=disabled,
# and run Google's driver installer.
priorityQuota: true
driverRoot: /home/kubernetes/bin/nvidia
# Container-Optimized OS mounts /var without exec.
stateDir: /home/kubernetes/bin/gpuyard
# A private cluster's firewall lets the API server reach this port.
controller:
  ports:
    webhook: 10250
policy:
  driver:
    enabled: false
