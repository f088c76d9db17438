{{- define "gpuyard.agent.name" -}}
{{ .Release.Name }}-agent
{{- end }}

{{- define "gpuyard.selector" -}}
app.kubernetes.io/name: gpuyard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpuyard.labels" -}}
{{ include "gpuyard.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
