image:
  # No image is published: build one with `cargo xtask image` and push it to your own registry.
  repository: gpuyard.local/gpuyard
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Where the driver lies on the nodes. Empty searches /run/nvidia/driver, /home/kubernetes/bin/nvidia,
# /usr/local/nvidia and /.
driverRoot: ""
# Holds the ledger and the staged driver. Its file system must allow execution.
stateDir: /var/lib/gpuyard
# The kubelet's --root-dir.
kubeletDir: /var/lib/kubelet

agent:
  # The image is built for x86-64 only.
  nodeSelector:
    kubernetes.io/arch: amd64
  priorityClassName: system-node-critical
  # No memory limit: the driver's own library grows with the number of cards.
  resources:
    requests:
      cpu: 10m
      memory: 64Mi

# Lets manifests with `runtimeClassName: nvidia` run. A class that exists already is left alone.
runtimeClass:
  # `helm template` cannot see the cluster: turn this off there if the class exists.
  create: true
  # The nodes' ordinary handler.
  handler: runc

# The spec of the GpuPolicy.
policy:
  # Any of infiniband, gdrcopy and imex.
  extraDevices: []
