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
