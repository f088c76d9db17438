# For k3s. NOT VERIFIED: written from its documentation.
# k3s has a RuntimeClass nvidia of its own, which works only with the shim or NVIDIA's toolkit.
runtimeClass:
  create: false
# Shares need NRI, which k3s has from containerd 2 on. For an older one, this sets up the shim and restarts k3s.
runtime:
  configure: false
