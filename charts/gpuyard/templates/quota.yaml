{{- if .Values.priorityQuota }}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ .Release.Name }}-critical
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec:
  hard:
    pods: "20000"
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-node-critical, system-cluster-critical]
{{- end }}
