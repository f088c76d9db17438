{{- $name := include "gpuyard.agent.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- if .Values.agent.readAsNode }}
  - apiGroups: [authentication.k8s.io]
    resources: [nodes]
    verbs: ["impersonate:associated-node"]
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: ["impersonate-on:associated-node:list", "impersonate-on:associated-node:watch"]
  {{- else }}
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  {{- end }}
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # The core group is for agents of 0.2.0, which run on during an upgrade.
  - apiGroups: [events.k8s.io, ""]
    resources: [events]
    verbs: [create]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [gpuyard.io]
    resources: [gpunodes]
    verbs: [list, watch, create, patch]
  - apiGroups: [gpuyard.io]
    resources: [gpunodes/status]
    verbs: [patch]
  - apiGroups: [gpuyard.io]
    resources: [gpupolicies]
    resourceNames: [default]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
