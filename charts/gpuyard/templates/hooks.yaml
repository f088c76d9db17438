{{- /*
Only where Helm sees a cluster: piped from `helm template` into kubectl, these Jobs would run at once.
*/}}
{{- if lookup "v1" "Namespace" "" "kube-system" }}
{{- $crds := list (dict "apiGroups" (list "apiextensions.k8s.io") "resources" (list "customresourcedefinitions")
  "resourceNames" (list "gpunodes.gpuyard.io" "gpupolicies.gpuyard.io" "gpuviews.gpuyard.io") "verbs" (list "create" "patch")) }}
{{- $leave := list
  (dict "apiGroups" (list "gpuyard.io") "resources" (list "gpupolicies" "gpunodes") "verbs" (list "get" "list" "create" "patch" "delete"))
  (dict "apiGroups" (list "") "resources" (list "nodes" "nodes/status") "verbs" (list "get" "patch"))
  (dict "apiGroups" (list "events.k8s.io") "resources" (list "events") "verbs" (list "create"))
  (dict "apiGroups" (list "resource.k8s.io") "resources" (list "deviceclasses") "verbs" (list "deletecollection"))
  (dict "apiGroups" (list "apps") "resources" (list "daemonsets") "verbs" (list "deletecollection")) }}
{{- range list (list "pre-upgrade" "crds" $crds (list "upgrade-crds")) (list "pre-delete" "leave" $leave (list "leave" "--namespace" $.Release.Namespace)) }}
{{- $name := printf "%s-%s" (include "gpuyard.prefix" $) (index . 1) }}
{{- $hook := dict "helm.sh/hook" (index . 0) "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  annotations: {{ toJson $hook }}
rules: {{ index . 2 | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  annotations: {{ toJson $hook }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ $.Release.Namespace | quote }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  backoffLimit: 2
  template:
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      nodeSelector: {{ include "gpuyard.nodeSelector" $.Values.controller.nodeSelector }}
      tolerations: {{ append ($.Values.controller.tolerations | default list) (dict "key" "gpuyard.io/repair" "operator" "Exists") | toJson }}
      containers:
        - name: {{ index . 1 }}
          image: {{ include "gpuyard.image" $ }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: {{ index . 3 | toJson }}
          resources: {{ toJson $.Values.controller.resources }}
          securityContext: {{- include "gpuyard.unprivileged" $ | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
{{- end }}
