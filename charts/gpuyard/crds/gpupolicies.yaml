# Generated from crates/api.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpupolicies.gpuyard.io
spec:
  group: gpuyard.io
  names:
    kind: GpuPolicy
    plural: gpupolicies
    singular: gpupolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.scheduling.strategy
      name: Strategy
      type: string
    - jsonPath: .spec.health.remediation
      name: Remediation
      type: string
    - jsonPath: .spec.extraDevices
      name: Extra devices
      type: string
    - jsonPath: .status.nodes
      name: Nodes ready
      type: string
    - jsonPath: .spec.driver.version
      name: Driver
      type: string
    - jsonPath: .status.conditions[?(@.type=="DriversCurrent")].reason
      name: Rollout
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: How the cluster's GPUs are offered. Changes apply live.
        properties:
          spec:
            properties:
              dra:
                description: >-
                  Offers the cards through Dynamic Resource Allocation, and not by the device
                  plugin.
                type: boolean
              driver:
                default:
                  enabled: false
                  version: "595.91.07"
                  repository: nvcr.io/nvidia/driver
                  precompiled: false
                  kernelModuleType: auto
                  imagePullSecrets: []
                  env: {}
                description: >-
                  The driver for nodes that have none of their own. Any change rolls over them,
                  node by node.
                properties:
                  enabled:
                    default: false
                    description: Off, it installs and changes nothing; the drivers that it has installed stay.
                    type: boolean
                  env:
                    additionalProperties:
                      type: string
                    default: {}
                    description: For the driver's container, such as HTTPS_PROXY.
                    type: object
                  imagePullSecrets:
                    default: []
                    description: Names of Secrets in gpuyard's namespace.
                    items:
                      type: string
                    type: array
                  kernelModuleType:
                    default: auto
                    enum:
                    - auto
                    - open
                    - proprietary
                    type: string
                  precompiled:
                    default: false
                    description: Takes the image that has modules for the node's very kernel, and builds none.
                    type: boolean
                  repository:
                    default: nvcr.io/nvidia/driver
                    description: The image without its tag.
                    pattern: ^[a-zA-Z0-9.-]+(:[0-9]+)?(/[a-z0-9._-]+)*$
                    type: string
                  version:
                    default: "595.91.07"
                    description: Such as 580.95.05. Precompiled images go by the branch alone.
                    pattern: ^[0-9]{3,4}(\.[0-9]{1,4}){0,2}$
                    type: string
                type: object
              excludedCards:
                default: []
                description: "Cards that Kubernetes does not get: all, or by index, UUID, PCI address or part of the model's name."
                items:
                  maximum: 1023.0
                  minimum: 0.0
                  pattern: \S
                  x-kubernetes-int-or-string: true
                type: array
              extraDevices:
                default: []
                description: Devices that GPU pods created from now on get beside their cards.
                items:
                  enum:
                  - infiniband
                  - gdrcopy
                  - imex
                  type: string
                type: array
              health:
                default:
                  remediation: Isolate
                  ignoredXids: []
                  fatalXids: []
                  maxRetiredPages: 60
                  maxEccErrors: 10000
                properties:
                  fatalXids:
                    default: []
                    description: Further Xids that isolate a card until it is reset.
                    items:
                      format: uint32
                      maximum: 4294967295.0
                      minimum: 0.0
                      type: integer
                    type: array
                  ignoredXids:
                    default: []
                    description: Xids and SXids that never isolate a card.
                    items:
                      format: uint32
                      maximum: 4294967295.0
                      minimum: 0.0
                      type: integer
                    type: array
                  maxEccErrors:
                    default: 10000
                    description: Likewise for the single-bit and double-bit errors of its whole life.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  maxRetiredPages:
                    default: 60
                    description: >-
                      A card with more is marked for replacement, unless all were for correctable
                      errors.
                    format: uint64
                    minimum: 0.0
                    type: integer
                  remediation:
                    default: Isolate
                    description: The furthest that gpuyard may go by itself to cure a faulty card.
                    enum:
                    - Isolate
                    - Evict
                    - Reset
                    - Reboot
                    type: string
                type: object
              idlePods:
                default:
                  warnAfterSeconds: 0
                  graceSeconds: 600
                  evict: false
                description: What becomes of a pod that holds a GPU and runs nothing on it.
                properties:
                  evict:
                    default: false
                    description: >-
                      Evicts the pod if that makes room for a waiting one. Otherwise an event only
                      says that it would.
                    type: boolean
                  graceSeconds:
                    default: 600
                    description: The time from the warning to the earliest eviction.
                    format: uint32
                    maximum: 4294967295.0
                    minimum: 0.0
                    type: integer
                  warnAfterSeconds:
                    default: 0
                    description: After this long the pod gets a warning event. 0 turns it all off.
                    format: uint32
                    maximum: 4294967295.0
                    minimum: 0.0
                    type: integer
                type: object
              maxUnavailable:
                description: |-
                  How many GPU nodes gpuyard may disturb at once: a number, or a percentage. It is 10% by
                  default, and never less than one node.
                maximum: 1000000.0
                minimum: 1.0
                nullable: true
                pattern: ^(100|[1-9][0-9]?)%$
                x-kubernetes-int-or-string: true
              mig:
                properties:
                  dryRun:
                    default: false
                    description: Only reports what a layout would change.
                    type: boolean
                  followLabel:
                    default: false
                    description: Lets a node's label nvidia.com/mig.config name its layout.
                    type: boolean
                  layout:
                    default: ""
                    description: "The instances that the cards are to have: all-PROFILE, all-balanced, all-enabled, all-disabled, or one of layouts."
                    type: string
                  layouts:
                    additionalProperties:
                      items:
                        description: The last that names a card counts. A card that none names stays as it is.
                        properties:
                          cards:
                            default: []
                            description: Named as in excludedCards. Empty means all.
                            items:
                              maximum: 1023.0
                              minimum: 0.0
                              pattern: \S
                              x-kubernetes-int-or-string: true
                            type: array
                          deviceFilter:
                            default: []
                            description: PCI ids, such as 0x233010DE. Empty means any.
                            items:
                              type: string
                            type: array
                          enabled:
                            description: Whether the cards are in MIG mode.
                            type: boolean
                          instances:
                            additionalProperties:
                              format: uint32
                              maximum: 4294967295.0
                              minimum: 0.0
                              type: integer
                            default: {}
                            description: How many of each profile.
                            type: object
                        required:
                        - enabled
                        type: object
                      type: array
                    default: {}
                    description: Layouts of your own, by name.
                    type: object
                  leaveForWholeCards:
                    default: false
                    description: >-
                      With the strategy on-demand, lets an idle card leave MIG mode for a whole-GPU
                      pod or a share.
                    type: boolean
                type: object
              migStrategy:
                default: none
                description: How the instances of cards in MIG mode are offered.
                enum:
                - none
                - single
                - mixed
                - on-demand
                type: string
              pools:
                default: []
                description: A node is in the first pool that selects it.
                items:
                  description: >-
                    Each field that a pool has replaces the policy's; its driver and health do so
                    field by field.
                  properties:
                    dra:
                      nullable: true
                      type: boolean
                    driver:
                      description: What a pool has otherwise than the policy's driver.
                      nullable: true
                      properties:
                        enabled:
                          nullable: true
                          type: boolean
                        env:
                          additionalProperties:
                            type: string
                          nullable: true
                          type: object
                        imagePullSecrets:
                          items:
                            type: string
                          nullable: true
                          type: array
                        kernelModuleType:
                          enum:
                          - auto
                          - open
                          - proprietary
                          - null
                          nullable: true
                          type: string
                        precompiled:
                          nullable: true
                          type: boolean
                        repository:
                          nullable: true
                          pattern: ^[a-zA-Z0-9.-]+(:[0-9]+)?(/[a-z0-9._-]+)*$
                          type: string
                        version:
                          nullable: true
                          pattern: ^[0-9]{3,4}(\.[0-9]{1,4}){0,2}$
                          type: string
                      type: object
                    excludedCards:
                      items:
                        maximum: 1023.0
                        minimum: 0.0
                        pattern: \S
                        x-kubernetes-int-or-string: true
                      nullable: true
                      type: array
                    extraDevices:
                      items:
                        enum:
                        - infiniband
                        - gdrcopy
                        - imex
                        type: string
                      nullable: true
                      type: array
                    health:
                      description: What a pool has otherwise than the policy's health.
                      nullable: true
                      properties:
                        remediation:
                          enum:
                          - Isolate
                          - Evict
                          - Reset
                          - Reboot
                          - null
                          nullable: true
                          type: string
                      type: object
                    migLayout:
                      description: Replaces mig.layout.
                      nullable: true
                      type: string
                    migStrategy:
                      enum:
                      - none
                      - single
                      - mixed
                      - on-demand
                      - null
                      nullable: true
                      type: string
                    name:
                      maxLength: 63
                      minLength: 1
                      type: string
                    nodeSelector:
                      additionalProperties:
                        type: string
                      description: Its nodes have all these labels.
                      type: object
                    timeSlicing:
                      description: Offers a card several times over, with no limit on any of its pods.
                      nullable: true
                      properties:
                        failRequestsGreaterThanOne:
                          default: false
                          description: >-
                            Fails a container that asks for several replicas, which would not get it more
                            of a card.
                          type: boolean
                        renameByDefault:
                          default: false
                          description: Adds .shared to the name of the replicas' resource.
                          type: boolean
                        resources:
                          default: []
                          description: The first that matches a card counts.
                          items:
                            properties:
                              cards:
                                default: []
                                description: Named as in excludedCards. Empty means all.
                                items:
                                  maximum: 1023.0
                                  minimum: 0.0
                                  pattern: \S
                                  x-kubernetes-int-or-string: true
                                type: array
                              name:
                                default: nvidia.com/gpu
                                description: The resource that the card, or its MIG instance, would be otherwise.
                                pattern: ^nvidia\.com/(gpu|mig-[a-z0-9.-]+)$
                                type: string
                              replicas:
                                description: With 1, the cards are left as they are.
                                format: uint32
                                maximum: 256.0
                                minimum: 1.0
                                type: integer
                            required:
                            - replicas
                            type: object
                          type: array
                      type: object
                    unsharedCards:
                      items:
                        maximum: 1023.0
                        minimum: 0.0
                        pattern: \S
                        x-kubernetes-int-or-string: true
                      nullable: true
                      type: array
                  required:
                  - name
                  - nodeSelector
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              scheduling:
                default:
                  strategy: least-fragmentation
                  wholeGpus: false
                  wholeGpusAsShares: false
                  replaces:
                  - volcano
                  - hami-scheduler
                  autoscaler: false
                  defragment: false
                  movesPerHour: 20
                properties:
                  autoscaler:
                    default: false
                    description: >-
                      Shows shares to Cluster Autoscaler and Karpenter, through pods that ask for
                      whole cards.
                    type: boolean
                  defragment:
                    default: false
                    description: Moves running pods, by evicting them, where that lets a waiting pod run.
                    type: boolean
                  movesPerHour:
                    default: 20
                    description: The most pods that are moved in any hour.
                    format: uint32
                    maximum: 200.0
                    minimum: 0.0
                    type: integer
                  replaces:
                    default:
                    - volcano
                    - hami-scheduler
                    description: Shares that name one of these schedulers come to gpuyard's.
                    items:
                      type: string
                    type: array
                  strategy:
                    default: least-fragmentation
                    enum:
                    - least-fragmentation
                    - binpack
                    - spread
                    type: string
                  wholeGpus:
                    default: false
                    description: Also sends pods with whole GPUs to gpuyard's scheduler.
                    type: boolean
                  wholeGpusAsShares:
                    default: false
                    description: >-
                      Turns requests for whole cards into shares of all of each card, which outlast a
                      reboot.
                    type: boolean
                type: object
              sharing:
                default:
                  nodeSelector: {}
                  gpushareUnit: GiB
                  evictOverruns: false
                properties:
                  evictOverruns:
                    default: false
                    description: Evicts a pod that holds more memory than its share, and does not only report it.
                    type: boolean
                  gpushareUnit:
                    default: GiB
                    description: The unit of aliyun.com/gpu-mem.
                    enum:
                    - GiB
                    - MiB
                    type: string
                  nodeSelector:
                    additionalProperties:
                      type: string
                    default: {}
                    description: Only nodes with all these labels share their cards.
                    type: object
                type: object
              timeSlicing:
                default:
                  renameByDefault: false
                  failRequestsGreaterThanOne: false
                  resources: []
                description: Offers a card several times over, with no limit on any of its pods.
                properties:
                  failRequestsGreaterThanOne:
                    default: false
                    description: >-
                      Fails a container that asks for several replicas, which would not get it more
                      of a card.
                    type: boolean
                  renameByDefault:
                    default: false
                    description: Adds .shared to the name of the replicas' resource.
                    type: boolean
                  resources:
                    default: []
                    description: The first that matches a card counts.
                    items:
                      properties:
                        cards:
                          default: []
                          description: Named as in excludedCards. Empty means all.
                          items:
                            maximum: 1023.0
                            minimum: 0.0
                            pattern: \S
                            x-kubernetes-int-or-string: true
                          type: array
                        name:
                          default: nvidia.com/gpu
                          description: The resource that the card, or its MIG instance, would be otherwise.
                          pattern: ^nvidia\.com/(gpu|mig-[a-z0-9.-]+)$
                          type: string
                        replicas:
                          description: With 1, the cards are left as they are.
                          format: uint32
                          maximum: 256.0
                          minimum: 1.0
                          type: integer
                      required:
                      - replicas
                      type: object
                    type: array
                type: object
              unsharedCards:
                default: []
                description: Cards that take neither shares nor replicas, named likewise.
                items:
                  maximum: 1023.0
                  minimum: 0.0
                  pattern: \S
                  x-kubernetes-int-or-string: true
                type: array
            type: object
          status:
            nullable: true
            properties:
              conditions:
                default: []
                description: NodesReady and DriversCurrent.
                items:
                  properties:
                    lastTransitionTime:
                      default: ""
                      type: string
                    message:
                      default: ""
                      type: string
                    observedGeneration:
                      default: 0
                      format: int64
                      type: integer
                    reason:
                      default: ""
                      type: string
                    status:
                      default: ""
                      type: string
                    type:
                      default: ""
                      type: string
                  type: object
                type: array
              nodes:
                default: ""
                description: "The GPU nodes that are ready, of all: 2/3."
                type: string
              turns:
                default: []
                description: The nodes that are being disturbed, within maxUnavailable.
                items:
                  description: One node's part of the budget.
                  properties:
                    node:
                      type: string
                    since:
                      description: In seconds since 1970.
                      format: uint64
                      minimum: 0.0
                      type: integer
                  required:
                  - node
                  - since
                  type: object
                type: array
            type: object
        required:
        - spec
        title: GpuPolicy
        type: object
        x-kubernetes-validations:
        - message: a cluster has one GpuPolicy, named default
          rule: self.metadata.name == 'default'
    served: true
    storage: true
    subresources:
      status: {}
