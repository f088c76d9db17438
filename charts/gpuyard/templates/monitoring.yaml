{{- $labels := merge (include "gpuyard.labels" . | fromYaml) .Values.metrics.labels }}
{{- if .Values.metrics.serviceMonitor }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "gpuyard.prefix" . }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  selector: {{- include "gpuyard.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: 9400
      targetPort: {{ empty .Values.metrics.tlsSecret | ternary "metrics" "metrics-tls" }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "gpuyard.prefix" . }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "gpuyard.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: metrics
      honorLabels: true
      {{- with .Values.metrics.tlsSecret }}
      scheme: https
      bearerTokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
      tlsConfig:
        serverName: gpuyard-metrics
        ca:
          secret:
            name: {{ quote . }}
            key: ca.crt
      {{- end }}
      # dcgm-exporter's chart honours no labels, so its users' queries have these names.
      metricRelabelings:
        {{- range list "namespace" "pod" "container" }}
        - action: replace
          sourceLabels: [__name__, {{ . }}]
          regex: DCGM_.*;(.+)
          targetLabel: exported_{{ . }}
        {{- end }}
{{- end }}
{{- if .Values.metrics.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}-alerts
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.metrics.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}-rules
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  gpuyard.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
