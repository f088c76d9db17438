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
        required:
        - spec
        title: GpuPolicy
        type: object
        x-kubernetes-validations:
        - message: a cluster has one GpuPolicy, named default
          rule: self.metadata.name == 'default'
    served: true
    storage: true
