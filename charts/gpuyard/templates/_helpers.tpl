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

{{- define "gpuyard.controller.name" -}}
{{ include "gpuyard.prefix" . }}-controller
{{- end }}

{{/* The release's name, unless that could not begin a Service's. */}}
{{- define "gpuyard.prefix" -}}
{{ regexMatch "^[a-z][-a-z0-9]{0,51}$" .Release.Name | ternary .Release.Name (printf "gpuyard-%s" (sha256sum .Release.Name | trunc 8)) }}
{{- end }}

{{- define "gpuyard.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
capabilities:
  drop: [ALL]
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{- define "gpuyard.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
{{- end }}

{{/* Not empty where shares are installed. The webhook's conditions need Kubernetes 1.30. */}}
{{- define "gpuyard.shares" -}}
{{ if and .Values.controller.enabled (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}true{{ end }}
{{- end }}

{{- define "gpuyard.autoscaler" -}}
{{ if dig "scheduling" "autoscaler" false (.Values.policy | default dict) }}true{{ end }}
{{- end }}

{{/* A CEL test of whether any container has a resource k, with the value m[k], that meets the given one. */}}
{{- define "gpuyard.anyResource" -}}
(request.kind.kind == 'Pod' ? object.?spec
  : request.kind.kind == 'PodTemplate' ? object.?template.?spec
  : request.kind.kind == 'CronJob' ? object.?spec.?jobTemplate.?spec.?template.?spec
  : object.?spec.?template.?spec).optMap(s,
  (s.?containers.orValue([]) + s.?initContainers.orValue([])).exists(c,
    [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(m, m.exists(k,
      {{ . }})))).orValue(false)
{{- end }}

{{/* The controller's ports. `helm upgrade --reuse-values` from release 0.2.0 has none. */}}
{{- define "gpuyard.ports" -}}
{{ merge (dict) (.Values.controller.ports | default dict) (dict "webhook" 8443 "metrics" 9400 "extender" 8080 "scheduler" 9410) | toJson }}
{{- end }}

{{/* Argo CD gives the cluster's version without its patch number. */}}
{{- define "gpuyard.scheduler.tag" -}}
{{- $version := regexFind "[0-9]+\\.[0-9]+(\\.[0-9]+)?" .Capabilities.KubeVersion.Version | semver -}}
{{ .Values.scheduler.image.tag | default (printf "v%d.%d.%d" $version.Major $version.Minor $version.Patch) }}
{{- end }}

{{/*
These take the root and the metrics' plain port. Scraping is off beside a ServiceMonitor, or a Prometheus that heeds both
would count everything twice.
*/}}
{{- define "gpuyard.scrape" -}}
{{- $metrics := (first .).Values.metrics -}}
prometheus.io/scrape: {{ not $metrics.serviceMonitor | quote }}
prometheus.io/port: {{ add (last .) (empty $metrics.tlsSecret | ternary 0 1) | quote }}
{{- if $metrics.tlsSecret }}
prometheus.io/scheme: https
{{- end }}
{{- end }}

{{- define "gpuyard.metricsPorts" -}}
- name: metrics
  containerPort: {{ last . }}
{{- if (first .).Values.metrics.tlsSecret }}
- name: metrics-tls
  containerPort: {{ add1 (last .) }}
{{- end }}
{{- end }}

{{/* It is optional, so that a missing certificate costs the metrics and not the GPUs. */}}
{{- define "gpuyard.metricsVolume" -}}
{{- with .Values.metrics.tlsSecret -}}
- name: metrics-tls
  secret:
    secretName: {{ quote . }}
    optional: true
{{- end }}
{{- end }}

{{- define "gpuyard.nodeSelector" -}}
{{- $all := merge (dict "kubernetes.io/os" "linux") (. | default dict) }}
{{- ternary (omit $all "kubernetes.io/arch") $all (empty (get $all "kubernetes.io/arch")) | toJson }}
{{- end }}
