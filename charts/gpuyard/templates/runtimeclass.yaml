{{- if .Values.runtimeClass.create }}
{{- $existing := lookup "node.k8s.io/v1" "RuntimeClass" "" "nvidia" }}
{{- $owner := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $existing }}
{{- if or (not $existing) (eq $owner .Release.Name) }}
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: nvidia
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
handler: {{ .Values.runtimeClass.handler | quote }}
{{- end }}
{{- end }}
