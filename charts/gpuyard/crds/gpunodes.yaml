# Generated from crates/api.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpunodes.gpuyard.io
spec:
  group: gpuyard.io
  names:
    kind: GpuNode
    plural: gpunodes
    singular: gpunode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.cards[0].name
      name: Model
      type: string
    - jsonPath: .status.offered
      name: Offered
      type: integer
    - jsonPath: .status.driverVersion
      name: Driver
      type: string
    - jsonPath: .status.findings[0].cause
      name: Problem
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The GPUs of the Node of the same name. Its agent writes it.
        properties:
          spec:
            type: object
          status:
            nullable: true
            properties:
              cards:
                default: []
                items:
                  properties:
                    index:
                      format: uint32
                      minimum: 0.0
                      type: integer
                    memoryMiB:
                      format: uint64
                      minimum: 0.0
                      nullable: true
                      type: integer
                    minor:
                      description: The N of /dev/nvidiaN.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    name:
                      type: string
                    numaNode:
                      format: uint32
                      minimum: 0.0
                      nullable: true
                      type: integer
                    offer:
                      description: How pods can have the card. Absent while they cannot; the findings say why.
                      enum:
                      - Whole
                      - null
                      nullable: true
                      type: string
                    pci:
                      type: string
                    reservedMiB:
                      description: The part of the memory that the driver keeps for itself.
                      format: uint64
                      minimum: 0.0
                      nullable: true
                      type: integer
                    uuid:
                      type: string
                  required:
                  - index
                  - minor
                  - name
                  - pci
                  - uuid
                  type: object
                type: array
              cudaVersion:
                description: The newest CUDA that this driver runs.
                nullable: true
                type: string
              driverVersion:
                description: The driver that last worked.
                nullable: true
                type: string
              findings:
                default: []
                description: What is wrong; a broken driver comes first.
                items:
                  description: A cause that was seen on a machine.
                  properties:
                    cause:
                      description: The cause's id.
                      type: string
                    evidence:
                      description: What was seen.
                      type: string
                    fix:
                      description: What to do about it.
                      type: string
                    severity:
                      enum:
                      - error
                      - warning
                      - info
                      type: string
                  required:
                  - cause
                  - evidence
                  - fix
                  - severity
                  type: object
                type: array
              grants:
                default: []
                items:
                  description: One container's hold on one card.
                  properties:
                    card:
                      description: The card's UUID.
                      type: string
                    container:
                      type: string
                    kind:
                      description: How much of the card is held.
                      enum:
                      - Whole
                      type: string
                    namespace:
                      type: string
                    pod:
                      type: string
                  required:
                  - card
                  - container
                  - kind
                  - namespace
                  - pod
                  type: object
                type: array
              offered:
                default: 0
                description: How many cards are offered to pods, granted ones included.
                format: uint32
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: GpuNode
        type: object
    served: true
    storage: true
    subresources:
      status: {}
