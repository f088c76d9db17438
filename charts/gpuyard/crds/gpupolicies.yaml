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
                      minimum: 0.0
                      type: integer
                    type: array
                  ignoredXids:
                    default: []
                    description: Xids and SXids that never isolate a card.
                    items:
                      format: uint32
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
              maxUnavailable:
                description: |-
                  How many GPU nodes gpuyard may disturb at once: a number, or a percentage. It is 10% by
                  default, and never less than one node.
                maximum: 1000000.0
                minimum: 1.0
                nullable: true
                pattern: ^(100|[1-9][0-9]?)%$
                x-kubernetes-int-or-string: true
              scheduling:
                default:
                  strategy: least-fragmentation
                  wholeGpus: false
                  replaces:
                  - volcano
                  - hami-scheduler
                properties:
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
            type: object
          status:
            nullable: true
            properties:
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
