# Generated from crates/api.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuviews.gpuyard.io
spec:
  group: gpuyard.io
  names:
    kind: GpuView
    plural: gpuviews
    singular: gpuview
  scope: Namespaced
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A question of gpuyard's commands, answered with nothing of other namespaces'
          pods. It lasts a minute at most.
        properties:
          spec:
            properties:
              command:
                enum:
                - status
                - top
                - why
                type: string
              name:
                description: The pod for `why`. For the others, the one node to show.
                maxLength: 253
                nullable: true
                pattern: ^[a-z0-9][-.a-z0-9]*$
                type: string
            required:
            - command
            type: object
          status:
            nullable: true
            properties:
              answer:
                default: ""
                description: JSON for the command to read.
                type: string
              error:
                default: ""
                description: Why there is no answer.
                type: string
            type: object
        required:
        - spec
        title: GpuView
        type: object
    served: true
    storage: true
    subresources:
      status: {}
