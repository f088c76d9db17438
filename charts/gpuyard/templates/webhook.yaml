{{- if include "gpuyard.shares" . }}
{{- $name := include "gpuyard.controller.name" . }}
{{- $dialects := "k.matches('^(gpuyard[.]io/(gpu|mig)-|aliyun[.]com/gpu-mem$|volcano[.]sh/gpu-(mem[.]|core[.])|nvidia[.]com/(gpumem|gpucores|priority$))')" }}
{{- $queued := "request.kind.kind == 'Job' && request.operation == 'CREATE' && object.metadata.?labels[?'kueue.x-k8s.io/queue-name'].hasValue()" }}
{{- $rounded := "request.kind.kind == 'Pod' && object.metadata.?annotations[?'gpuyard.io/fractions'].hasValue()" }}
{{- $fraction := printf "!quantity(m[k]).isInteger() || (%s) || ((request.kind.kind == 'Pod' || (%s)) && quantity(m[k]).isGreaterThan(quantity('1G')))" $rounded $queued }}
{{- /*
Only what cannot do without the webhook depends on it: fractions, and Pods with a share. The rest it
sees if it is up: templates, to refuse nonsense early; whole-GPU Pods, for gpuyard's scheduler; misspelt
names, to warn of them; and updates of a Pod's spec, to keep what it made of the Pod.
*/}}
{{- $needed := printf "k == 'nvidia.com/gpu' ? %s : request.kind.kind == 'Pod' && %s" $fraction $dialects }}
{{- $optional := "k.matches('^(gpuyard[.]io/|nvidia[.]com/(gpu|mig-|priority$)|aliyun[.]com/gpu|volcano[.]sh/v?gpu)')" }}
# The controller fills it.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec:
  selector: {{- include "gpuyard.selector" . | nindent 4 }}
    app.kubernetes.io/component: controller
  ports:
    - port: 443
      targetPort: webhook
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
webhooks:
{{- range list (list "shares" "Fail" 10 $needed) (list "others" "Ignore" 2 $optional) }}
  - name: {{ index . 0 }}.gpuyard.io
    failurePolicy: {{ index . 1 }}
    timeoutSeconds: {{ index . 2 }}
    matchConditions:
      - name: asks-for-it
        expression: {{ include "gpuyard.anyResource" (index . 3) | toJson }}
    admissionReviewVersions: [v1]
    # On nodes with DRA, a pod needs a ResourceClaimTemplate.
    sideEffects: NoneOnDryRun
    # Another webhook may add a sidecar with a share.
    reinvocationPolicy: IfNeeded
    clientConfig:
      service:
        name: {{ $name }}
        namespace: {{ $.Release.Namespace | quote }}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
      - apiGroups: ["", apps, batch]
        apiVersions: [v1]
        resources: [podtemplates, replicationcontrollers, deployments, replicasets, statefulsets, daemonsets, jobs, cronjobs]
        operations: [CREATE, UPDATE]
{{- end }}
  - name: updates.gpuyard.io
    failurePolicy: Ignore
    timeoutSeconds: 2
    matchConditions:
      - name: has-gpus
        expression: {{ include "gpuyard.anyResource" $optional | toJson }}
      - name: changes-the-spec
        expression: object.spec != oldObject.spec
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig:
      service:
        name: {{ $name }}
        namespace: {{ $.Release.Namespace | quote }}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [UPDATE]
---
{{- /*
The webhook above marks the GPU pods of a namespace with a quota, and those must pass. The rest are checked if the
controller is up, since it may have been too slow to mark them.
*/}}
{{- $marked := "object.metadata.?annotations[?'gpuyard.io/quota'].hasValue()" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
webhooks:
{{- range list (list "quota" "Fail" 10 $marked) (list "unmarked" "Ignore" 2 (printf "!%s && %s" $marked (include "gpuyard.anyResource" $optional))) }}
  - name: {{ index . 0 }}.gpuyard.io
    failurePolicy: {{ index . 1 }}
    timeoutSeconds: {{ index . 2 }}
    matchConditions:
      - name: asks-for-it
        expression: {{ index . 3 | toJson }}
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    clientConfig:
      service:
        name: {{ $name }}
        namespace: {{ $.Release.Namespace | quote }}
        path: /quota
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
{{- end }}
  - name: claims.gpuyard.io
    failurePolicy: Ignore
    timeoutSeconds: 5
    matchConditions:
      - name: asks-for-cards
        expression: >-
          object.spec.?devices.?requests.orValue([]).exists(r,
            (has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([])).exists(a, a.deviceClassName in ['gpu.nvidia.com', 'mig.nvidia.com']))
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    clientConfig:
      service:
        name: {{ $name }}
        namespace: {{ .Release.Namespace | quote }}
        path: /quota
    rules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceclaims]
        operations: [CREATE]
---
# The replicas note here which pods they have just let past a quota.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ $name }}-quota
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
---
# And here, which pods they evict to make room, and for whom they hold it.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ $name }}-room
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
    app.kubernetes.io/component: room
{{- if include "gpuyard.autoscaler" . }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "gpuyard.prefix" . }}-reservation
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
description: For the pods that hold shared cards. Preempting one would free no card.
value: 1000000000
preemptionPolicy: Never
{{- end }}
{{- end }}
