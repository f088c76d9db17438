{{- /* OpenShift admits a pod only under a SecurityContextConstraints that its account may use. */}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
{{- $privileged := list (include "gpuyard.agent.name" .) }}
{{- /* The driver's pods run under the namespace's default account. */}}
{{- if and .Values.controller.enabled (ne (toString .Values.controller.runsDrivers) "false") }}
{{- $privileged = append $privileged "default" }}
{{- end }}
{{- $prefix := include "gpuyard.prefix" . }}
{{- $unprivileged := list (include "gpuyard.controller.name" .) (print $prefix "-crds") (print $prefix "-leave") }}
{{- /* Only the privileged one allows both the host's network and a user of the pod's own choice. */}}
{{- if .Values.controller.hostNetwork }}
{{- $privileged = append $privileged (include "gpuyard.controller.name" .) }}
{{- end }}
{{- range $constraints, $accounts := dict "privileged" $privileged "nonroot-v2" $unprivileged }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $prefix }}-scc-{{ $constraints }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:openshift:scc:{{ $constraints }}
subjects:
  {{- range $accounts }}
  - kind: ServiceAccount
    name: {{ . }}
    namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
{{- end }}
{{- end }}
