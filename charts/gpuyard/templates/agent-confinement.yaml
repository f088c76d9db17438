{{- /* RBAC cannot name "its own node". From 1.30 a pod's token says which that is. */}}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- $name := include "gpuyard.agent.name" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: ["", events.k8s.io, gpuyard.io]
        apiVersions: ["*"]
        resources: [nodes, nodes/status, events, gpunodes, gpunodes/status]
        operations: [CREATE, UPDATE]
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
    - name: labels
      expression: "[object, oldObject].map(o, o.metadata.?labels.orValue({}))"
    - name: slice
      expression: "oldObject == null ? object : oldObject"
  validations:
    - expression: >-
        variables.node != '' && variables.node == (
          request.resource.resource == 'resourceslices' ? variables.slice.spec.?nodeName.orValue('') :
          request.resource.resource != 'events' ? object.metadata.name :
          request.resource.group == '' ? object.?source.?host.orValue('') : object.?reportingInstance.orValue(''))
      message: a gpuyard agent may speak only for its own node
    - expression: >-
        request.resource.resource != 'nodes' || (
          object.spec == oldObject.spec &&
          object.metadata.?annotations == oldObject.metadata.?annotations &&
          object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
          variables.labels.all(l, l.all(k, k.startsWith('nvidia.com/') || variables.labels[0][?k] == variables.labels[1][?k])))
      message: a gpuyard agent may change only its Node's status and nvidia.com labels
    - expression: >-
        request.resource.resource != 'resourceslices' ||
        (variables.slice.spec.driver == 'gpu.nvidia.com' && variables.slice.spec.pool.name == variables.node)
      message: a gpuyard agent may publish only its node's pool of gpu.nvidia.com
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
