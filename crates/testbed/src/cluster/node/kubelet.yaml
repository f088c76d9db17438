apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  x509:
    clientCAFile: $CLUSTER/pki/ca.crt
# No DNS runs here, but without an address every pod gets a warning.
clusterDNS: [10.96.0.10]
cgroupDriver: cgroupfs
failSwapOn: false
oomScoreAdj: 0
# The disk is this machine's, and there is no registry to pull a collected image from.
imageGCHighThresholdPercent: 100
evictionHard:
  nodefs.available: 0%
  nodefs.inodesFree: 0%
  imagefs.available: 0%
featureGates:
  KubeletInUserNamespace: true
