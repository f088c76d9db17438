# For EKS with the NVIDIA variant of the AL2023 image. NOT VERIFIED: written from its documentation.
# That image brings its driver. Bottlerocket and Auto Mode run NVIDIA's plugin, beside which gpuyard stands back.
policy:
  driver:
    enabled: false
# The image's default runtime is NVIDIA's, under this name.
runtimeClass:
  handler: nvidia
