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
    - jsonPath: .status.sharing.via
      name: Sharing
      type: string
    - jsonPath: .status.driverVersion
      name: Driver
      type: string
    - jsonPath: .status.findings[?(@.severity!="info")].cause
      name: Problem
      type: string
    - jsonPath: .status.installation.phase
      name: Phase
      priority: 1
      type: string
    - jsonPath: .status.pool
      name: Pool
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The GPUs of the Node of the same name. Its agent writes the status.
        properties:
          spec:
            properties:
              admitting:
                description: "The UID of the latest share with a limit of nvidia.com/gpu: 0 that the controller has sent here."
                nullable: true
                type: string
              driver:
                description: The recipe of the driver that the controller wants the node to have.
                nullable: true
                type: string
              isolated:
                additionalProperties:
                  type: string
                description: "Cards that an admin keeps from new pods: the UUID, and the reason."
                type: object
              orders:
                additionalProperties:
                  description: |-
                    What the controller or an admin wants done about one fault. It counts for one try, so it can be
                    read any number of times.
                  properties:
                    action:
                      enum:
                      - Release
                      - Reset
                      - Reboot
                      type: string
                    fault:
                      description: The fault's id.
                      format: uint64
                      minimum: 0.0
                      type: integer
                    tries:
                      description: Failed and hindered, as the fault had them when the order was given.
                      format: uint32
                      maximum: 4294967295.0
                      minimum: 0.0
                      type: integer
                  required:
                  - action
                  - fault
                  - tries
                  type: object
                description: What the agent is to do about a card's fault, by the card's UUID.
                type: object
            type: object
          status:
            nullable: true
            properties:
              cards:
                default: []
                items:
                  properties:
                    draining:
                      description: >-
                        Pods hold it in a way that the policy no longer offers. It takes no new pod
                        until they have ended.
                      type: boolean
                    excluded:
                      description: The policy keeps it out, or another plugin serves it. It is never remedied.
                      type: boolean
                    fault:
                      description: Why one card is not offered.
                      nullable: true
                      properties:
                        byDriver:
                          description: Whether the driver itself has named the cure.
                          type: boolean
                        cause:
                          type: string
                        cure:
                          description: From mild to grave.
                          enum:
                          - Wait
                          - Reset
                          - Reboot
                          - Replace
                          type: string
                        evidence:
                          type: string
                        failedTries:
                          description: Cures that were carried out, and did not help.
                          format: uint32
                          maximum: 4294967295.0
                          minimum: 0.0
                          type: integer
                        hinderedTries:
                          description: Cures that could not be carried out, which says nothing against the card.
                          format: uint32
                          maximum: 4294967295.0
                          minimum: 0.0
                          type: integer
                        id:
                          description: When it was found, in milliseconds since 1970.
                          format: uint64
                          minimum: 0.0
                          type: integer
                        stage:
                          enum:
                          - Isolated
                          - Resetting
                          - Rebooting
                          - Treated
                          - Testing
                          type: string
                      required:
                      - byDriver
                      - cause
                      - cure
                      - evidence
                      - failedTries
                      - hinderedTries
                      - id
                      - stage
                      type: object
                    foreignMiB:
                      description: What processes outside all grants hold, rounded up.
                      format: uint64
                      minimum: 0.0
                      nullable: true
                      type: integer
                    index:
                      format: uint32
                      maximum: 4294967295.0
                      minimum: 0.0
                      type: integer
                    instancesMiB:
                      additionalProperties:
                        format: uint64
                        minimum: 0.0
                        type: integer
                      description: The memory of each MIG instance, by its UUID.
                      type: object
                    memoryMiB:
                      format: uint64
                      minimum: 0.0
                      nullable: true
                      type: integer
                    minor:
                      description: The N of /dev/nvidiaN.
                      format: uint32
                      maximum: 4294967295.0
                      minimum: 0.0
                      type: integer
                    name:
                      type: string
                    numaNode:
                      format: uint32
                      maximum: 4294967295.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                    offer:
                      description: How pods can have the card. Absent while they cannot; the findings say why.
                      enum:
                      - Whole
                      - Shared
                      - TimeSliced
                      - MIG
                      - null
                      nullable: true
                      type: string
                    onDemand:
                      description: Present on a card that makes MIG instances as pods ask for them.
                      nullable: true
                      properties:
                        foreign:
                          description: The instances that somebody else has made. They stay, and are not offered.
                          items:
                            description: A profile at an offset, in slices of the card's memory.
                            properties:
                              memoryMiB:
                                format: uint64
                                minimum: 0.0
                                type: integer
                              profile:
                                type: string
                              size:
                                format: uint32
                                maximum: 4294967295.0
                                minimum: 0.0
                                type: integer
                              start:
                                format: uint32
                                maximum: 4294967295.0
                                minimum: 0.0
                                type: integer
                            required:
                            - memoryMiB
                            - profile
                            - size
                            - start
                            type: object
                          type: array
                        mayBeWhole:
                          description: Whether it can be had whole while it is idle.
                          type: boolean
                        profiles:
                          items:
                            properties:
                              id:
                                description: The driver's number for it.
                                format: uint32
                                maximum: 4294967295.0
                                minimum: 0.0
                                type: integer
                              memoryMiB:
                                format: uint64
                                minimum: 0.0
                                type: integer
                              name:
                                type: string
                              size:
                                description: The slices of the card's memory that it takes.
                                format: uint32
                                maximum: 4294967295.0
                                minimum: 0.0
                                type: integer
                              starts:
                                description: The slices at which it can begin.
                                items:
                                  format: uint32
                                  maximum: 4294967295.0
                                  minimum: 0.0
                                  type: integer
                                type: array
                            required:
                            - id
                            - memoryMiB
                            - name
                            - size
                            - starts
                            type: object
                          type: array
                      required:
                      - mayBeWhole
                      - profiles
                      type: object
                    pci:
                      type: string
                    pieces:
                      additionalProperties:
                        format: uint32
                        maximum: 4294967295.0
                        minimum: 0.0
                        type: integer
                      description: Its replicas or MIG instances, counted by resource.
                      type: object
                    reservedBy:
                      description: The reservation pod that makes it count as taken.
                      nullable: true
                      type: string
                    reservedMiB:
                      description: The part of the memory that the driver keeps for itself.
                      format: uint64
                      minimum: 0.0
                      nullable: true
                      type: integer
                    resetWith:
                      description: The UUIDs of the cards that a reset of this one takes along.
                      items:
                        type: string
                      type: array
                    reshaping:
                      description: It is withdrawn, to get its declared MIG layout.
                      type: boolean
                    unshared:
                      description: It takes no new shares.
                      type: boolean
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
              dra:
                description: The cards are offered through DRA, as the node's ResourceSlice lists them.
                type: boolean
              driverVersion:
                description: The driver that last worked.
                nullable: true
                type: string
              farewell:
                description: "Set once the agent has undone its work for an uninstall: empty, or what went wrong."
                nullable: true
                type: string
              faultEvictions:
                description: The UIDs of pods on faulty cards that have asked to be evicted from one.
                items:
                  type: string
                type: array
              findings:
                default: []
                description: What is wrong; a broken driver comes first.
                items:
                  description: A cause that was seen on a machine.
                  properties:
                    card:
                      description: The UUID of the card, where only that one is concerned.
                      nullable: true
                      type: string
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
                    claim:
                      description: >-
                        Present when it is held through DRA. The containers that use one claim's device
                        each have a grant of it.
                      nullable: true
                      properties:
                        device:
                          description: The device's name in the node's ResourceSlice.
                          type: string
                        name:
                          type: string
                        podUid:
                          description: Empty while no pod uses the claim.
                          type: string
                        requests:
                          description: The claim's requests that the device serves.
                          items:
                            type: string
                          type: array
                        uid:
                          type: string
                        uuid:
                          description: The UUID of the card, or of its MIG instance.
                          type: string
                      required:
                      - device
                      - name
                      - podUid
                      - requests
                      - uid
                      - uuid
                      type: object
                    container:
                      type: string
                    device:
                      description: The kubelet's device, unless that is the card itself, as nvidia.com/gpu.
                      nullable: true
                      properties:
                        id:
                          type: string
                        resource:
                          type: string
                      required:
                      - id
                      - resource
                      type: object
                    instance:
                      description: Present for a MIG instance that is made on demand.
                      nullable: true
                      properties:
                        partition:
                          description: A profile at an offset, in slices of the card's memory.
                          properties:
                            memoryMiB:
                              format: uint64
                              minimum: 0.0
                              type: integer
                            profile:
                              type: string
                            size:
                              format: uint32
                              maximum: 4294967295.0
                              minimum: 0.0
                              type: integer
                            start:
                              format: uint32
                              maximum: 4294967295.0
                              minimum: 0.0
                              type: integer
                          required:
                          - memoryMiB
                          - profile
                          - size
                          - start
                          type: object
                        podUid:
                          type: string
                      required:
                      - partition
                      - podUid
                      type: object
                    kind:
                      description: How much of the card is held.
                      enum:
                      - Whole
                      - Shared
                      - TimeSliced
                      - MIG
                      type: string
                    namespace:
                      type: string
                    pod:
                      type: string
                    share:
                      description: Present when the kind is Shared.
                      nullable: true
                      properties:
                        compute:
                          description: Percent of the card's time; 0 reserves none.
                          format: uint32
                          maximum: 4294967295.0
                          minimum: 0.0
                          type: integer
                        memoryMiB:
                          format: uint64
                          minimum: 0.0
                          type: integer
                        podUid:
                          type: string
                        steps:
                          description: >-
                            The steps of a pod's start in which a container runs. Those that never run
                            together reuse room.
                          properties:
                            first:
                              format: uint32
                              maximum: 4294967295.0
                              minimum: 0.0
                              type: integer
                            last:
                              format: uint32
                              maximum: 4294967295.0
                              minimum: 0.0
                              type: integer
                          required:
                          - first
                          - last
                          type: object
                      required:
                      - compute
                      - memoryMiB
                      - podUid
                      - steps
                      type: object
                  required:
                  - card
                  - container
                  - kind
                  - namespace
                  - pod
                  type: object
                type: array
              idlePods:
                additionalProperties:
                  format: uint64
                  minimum: 0.0
                  type: integer
                description: When each idle pod was warned, in seconds since 1970, by its UID.
                type: object
              installation:
                description: How a node stands with its driver.
                nullable: true
                properties:
                  hasOwn:
                    default: false
                    description: |-
                      Whether the machine has a driver that is not gpuyard's, sound or not. Beside gpuyard's, only
                      one with a kernel module counts.
                    type: boolean
                  ordered:
                    description: The last spec.driver that the agent has seen.
                    nullable: true
                    type: string
                  phase:
                    default: Validating
                    enum:
                    - Missing
                    - Draining
                    - Installing
                    - Validating
                    - Ready
                    - Failed
                    type: string
                  platform:
                    default:
                      os: ""
                      kernel: ""
                    properties:
                      kernel:
                        default: ""
                        type: string
                      os:
                        default: ""
                        description: "As the images' tags have it: ubuntu24.04, rhel9."
                        type: string
                    type: object
                  running:
                    description: The recipe of the driver container that is up.
                    nullable: true
                    type: string
                type: object
              observedGeneration:
                description: The generation of the spec that the agent has seen.
                format: int64
                nullable: true
                type: integer
              offered:
                default: 0
                description: How many cards are offered to pods, granted ones included.
                format: uint32
                maximum: 4294967295.0
                minimum: 0.0
                type: integer
              overruns:
                description: >-
                  The UIDs of pods that hold more than their shares, where the policy has those
                  evicted.
                items:
                  type: string
                type: array
              policyGeneration:
                description: The generation of the policy that the agent has applied.
                format: int64
                nullable: true
                type: integer
              pool:
                description: The policy's pool that the node is in.
                nullable: true
                type: string
              sharing:
                description: Absent while the node cannot apply shares; the findings say why.
                nullable: true
                properties:
                  agent:
                    description: >-
                      The UID of the agent's pod. Shares are placed on the node only while that pod
                      is up.
                    type: string
                  via:
                    enum:
                    - NRI
                    - Shim
                    type: string
                required:
                - agent
                - via
                type: object
            type: object
        required:
        - spec
        title: GpuNode
        type: object
    served: true
    storage: true
    subresources:
      status: {}
