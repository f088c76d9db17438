# For EKS with the NVIDIA variant of the AL2023 image. NOT VERIFIED: written from its documentation.
# That image brings its driver. Bottlerocket and Auto Mode run NVIDIA's plugin, beside which gpuyard stands back.
# With Calico or Cilium in the place of AWS's network plugin, also set controller.hostNetwork.
policy:
  driver:
    enabled: false
# The image's default runtime is NVIDIA's, under this name. It gives a pod that asks for no GPU whichever its
# NVIDIA_VISIBLE_DEVICES names, so set accept-nvidia-visible-devices-envvar-when-unprivileged = false in the nodes'
# /etc/nvidia-container-runtime/config.toml.
runtimeClass:
  handler: nvidia
