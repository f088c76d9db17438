image:
  # No image is published: build one with `cargo xtask dist` and push it to your own registry.
  repository: gpuyard.local/gpuyard
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Where the driver lies on the nodes. Empty takes the first of these that has the loaded module's libraries:
# /run/nvidia/driver (a driver container), /home/kubernetes/bin/nvidia (GKE), /usr/local/nvidia, and / with the
# layouts of Debian, Ubuntu and the RHEL family.
driverRoot: ""
# Holds the ledger and the staged driver. Its file system must allow execution. Leave 1 GB free: the
# driver is copied unless it, or a driver container's layers, lie on the same mount.
stateDir: /var/lib/gpuyard
# The kubelet's --root-dir. The agent finds the running kubelet's by itself if it is another.
kubeletDir: /var/lib/kubelet
# Makes the ResourceQuota without which GKE admits no pod of a system priority.
priorityQuota: false

agent:
  nodeSelector:
    # Empty means any. Empty it, here and for the controller, if your image is for Arm too.
    kubernetes.io/arch: amd64
  priorityClassName: system-node-critical
  # Lets each agent read only its own Node and pods. Needs the API server's ConstrainedImpersonation,
  # which is on from Kubernetes 1.36.
  readAsNode: false
  # No memory limit: the driver's own library grows with the number of cards.
  resources:
    requests:
      cpu: 10m
      memory: 64Mi

runtime:
  # Shares need NRI (on by default from containerd 2) or the shim. This lets the agent make the shim
  # the default runtime of a GPU node that has no NRI, and restart that node's container runtime once.
  configure: false
  # Keeps a small NRI plugin in /opt/nri/plugins, which holds shares back while the agent is away.
  validator: true

# The webhook and the scheduler for shares, drivers, remediation and the policy's conditions.
# Whole GPUs on a node that has a driver need none of them.
controller:
  enabled: true
  replicas: 2
  # Lets it make DaemonSets in its namespace, which policy.driver needs.
  runsDrivers: true
  # Serves gpushare's extender routes, with no authentication, on node port 32766, and leaves pods with
  # aliyun.com/gpu-mem to the scheduler that calls them.
  gpushareRoutes: false
  # For an API server that cannot reach pods, as on EKS with Calico or Cilium. Each replica then needs a node of its own,
  # where any process on the host's network can call its extender, which binds pods.
  hostNetwork: false
  # A private GKE cluster's firewall lets the API server reach a webhook only on 443 and 10250.
  ports:
    webhook: 8443
    # The others need changing only where the host's network has them in use.
    metrics: 9400
    extender: 8080
    scheduler: 9410
  podDisruptionBudget: true
  nodeSelector:
    kubernetes.io/arch: amd64
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
  priorityClassName: system-cluster-critical
  resources:
    requests:
      cpu: 20m
      memory: 64Mi

# The stock kube-scheduler, which runs in the controller's pods.
scheduler:
  image:
    repository: registry.k8s.io/kube-scheduler
    # Empty means the cluster's version.
    tag: ""
  resources:
    requests:
      cpu: 20m
      memory: 64Mi

metrics:
  # Also serves Huawei CCE's names.
  cce: false
  # For the Prometheus Operator: a ServiceMonitor, and PrometheusRules with files/alerts.yaml and files/rules.yaml.
  serviceMonitor: false
  alerts: false
  rules: false
  # A ConfigMap with files/dashboard.json, which Grafana's sidecar picks up.
  dashboard: false
  # For those four, such as release: kube-prometheus-stack.
  labels: {}
  # The name of a TLS Secret in the release's namespace. With it, the metrics are served only over TLS, one port up,
  # to tokens that may get /metrics. Its certificate must name gpuyard-metrics, and its ca.crt must have the issuer.
  tlsSecret: ""

# Lets manifests with `runtimeClassName: nvidia` run. A class that exists already is left alone.
runtimeClass:
  # `helm template` cannot see the cluster: turn this off there if the class exists.
  create: true
  # The nodes' ordinary handler.
  handler: runc

# The spec of the GpuPolicy.
policy:
  # For nodes that have no driver of their own. docs/drivers.md has the other fields.
  driver:
    enabled: true
    version: 595.91.07
  # Offers the cards through Dynamic Resource Allocation, and not by the device plugin. See docs/dra.md.
  dra: false
  # none, single, mixed or on-demand. docs/mig.md has the fields under mig.
  migStrategy: none
  mig:
    # The instances that the cards are to have, such as all-balanced. Pods on the cards that change are evicted.
    layout: ""
    # Lets a node's label nvidia.com/mig.config name its layout.
    followLabel: false
    # Only reports what a layout would change.
    dryRun: false
    # With on-demand, lets an idle card leave MIG mode for a whole-GPU pod or a share.
    leaveForWholeCards: false
  # Such as resources: [{replicas: 4}].
  timeSlicing: {}
  # Cards that Kubernetes does not get, and cards that are given only whole.
  excludedCards: []
  unsharedCards: []
  # Nodes that differ: each has a name, a nodeSelector, and any of the fields above, extraDevices or health.remediation.
  pools: []
  # Any of infiniband, gdrcopy and imex.
  extraDevices: []
  sharing:
    # Only nodes with these labels share their cards, such as gpushare: "true".
    nodeSelector: {}
    # The unit of aliyun.com/gpu-mem: GiB or MiB.
    gpushareUnit: GiB
    # Evicts a pod that gets past its share of memory, and does not only report it.
    evictOverruns: false
  scheduling:
    # least-fragmentation, binpack or spread.
    strategy: least-fragmentation
    # Also sends pods with whole GPUs to gpuyard's scheduler, so that one scheduler gives out each card.
    wholeGpus: true
    # Turns requests for whole cards into shares of all of each card, so that bare pods outlast a reboot.
    wholeGpusAsShares: false
    # Shares that name one of these schedulers come to gpuyard's, unless they are in a gang or a queue.
    replaces: [volcano, hami-scheduler]
    # Shows shares to Cluster Autoscaler and Karpenter. It lets the controller make pods in its namespace.
    autoscaler: false
    # Moves running pods, by evicting them, where that lets a waiting pod run. `gpuyard defragment --dry-run` shows how.
    defragment: false
    movesPerHour: 20
  idlePods:
    # A pod that has run nothing on its GPU for this long gets a warning event. 0 turns it all off.
    warnAfterSeconds: 0
    # The time from the warning to the earliest eviction.
    graceSeconds: 600
    # Evicts such a pod if that makes room for a waiting one. Otherwise an event only says that it would.
    evict: false
  health:
    # The furthest that gpuyard may go to cure a faulty card: Isolate, Evict, Reset or Reboot.
    remediation: Isolate
  # How many GPU nodes it may disturb at once: a number or a percentage. One is always allowed.
  maxUnavailable: 10%
