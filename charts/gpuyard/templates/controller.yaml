{{- if .Values.controller.enabled }}
{{- $name := include "gpuyard.controller.name" . }}
{{- $shares := include "gpuyard.shares" . }}
{{- $ports := include "gpuyard.ports" . | fromJson }}
{{- if $shares }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
data:
  scheduler.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    leaderElection:
      resourceNamespace: {{ .Release.Namespace | quote }}
      resourceName: {{ $name }}
    clientConnection:
      qps: 200
      burst: 400
    percentageOfNodesToScore: 100
    podMaxBackoffSeconds: 1
    profiles:
      - schedulerName: gpuyard
        # These would spread what the extender packs. What a pod itself prefers still counts.
        plugins:
          score:
            disabled:
              - name: NodeResourcesFit
              - name: NodeResourcesBalancedAllocation
              - name: ImageLocality
        pluginConfig:
          - name: PodTopologySpread
            args:
              defaultingType: List
          # No node has these. A pod keeps them only for a quota to count.
          - name: NodeResourcesFit
            args:
              ignoredResources:
                - nvidia.com/gpumem
                - nvidia.com/gpumem-percentage
                - nvidia.com/gpucores
                - volcano.sh/gpu-mem.128Mi
                - volcano.sh/gpu-core.percentage
    extenders:
      - urlPrefix: http://127.0.0.1:{{ $ports.extender }}
        filterVerb: filter
        prioritizeVerb: prioritize
        preemptVerb: preempt
        bindVerb: bind
        weight: 1
        nodeCacheCapable: true
        httpTimeout: 30s
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
    app.kubernetes.io/component: controller
spec:
  replicas: {{ .Values.controller.replicas }}
  {{- if .Values.controller.hostNetwork }}
  # A new pod may need the ports that an old one holds.
  strategy:
    rollingUpdate:
      maxUnavailable: 1
  {{- end }}
  selector:
    matchLabels: {{- include "gpuyard.selector" . | nindent 6 }}
      app.kubernetes.io/component: controller
  template:
    metadata:
      annotations: {{- include "gpuyard.scrape" (list . $ports.metrics) | nindent 8 }}
      labels: {{- include "gpuyard.labels" . | nindent 8 }}
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: {{ $name }}
      {{- if .Values.controller.hostNetwork }}
      hostNetwork: true
      {{- end }}
      priorityClassName: {{ .Values.controller.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ include "gpuyard.nodeSelector" .Values.controller.nodeSelector }}
      # On a cluster of one node, it must outlast the drain that it has begun.
      tolerations: {{ append (.Values.controller.tolerations | default list) (dict "key" "gpuyard.io/repair" "operator" "Exists") | toJson }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "gpuyard.selector" . | nindent 14 }}
              app.kubernetes.io/component: controller
      containers:
        - name: controller
          image: {{ include "gpuyard.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - controller
            - --name={{ $name }}
            {{- if not $shares }}
            - --no-shares
            {{- end }}
            {{- if .Values.controller.gpushareRoutes }}
            - --gpushare-routes
            {{- end }}
            {{- range $service, $usual := dict "webhook" "8443" "metrics" "9400" "extender" "8080" }}
            {{- if ne (get $ports $service | toString) $usual }}
            - --{{ $service }}-port={{ get $ports $service }}
            {{- end }}
            {{- end }}
            {{- if .Values.metrics.tlsSecret }}
            - --metrics-tls=/metrics-tls
            {{- end }}
          ports: {{- include "gpuyard.metricsPorts" (list . $ports.metrics) | nindent 12 }}
            - name: webhook
              containerPort: {{ $ports.webhook }}
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 2
            timeoutSeconds: 10
          # The probe fails only if the process has stopped answering for five minutes.
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          resources: {{ toJson .Values.controller.resources }}
          securityContext: {{- include "gpuyard.unprivileged" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- if .Values.metrics.tlsSecret }}
          volumeMounts:
            - name: metrics-tls
              mountPath: /metrics-tls
          {{- end }}
        {{- if $shares }}
        - name: scheduler
          {{- $tag := include "gpuyard.scheduler.tag" . }}
          image: {{ printf "%s:%s" .Values.scheduler.image.repository $tag | quote }}
          command:
            - kube-scheduler
            - --config=/etc/gpuyard/scheduler.yaml
            - --secure-port={{ $ports.scheduler }}
            - --authentication-skip-lookup
          # It fails until the scheduler has read the cluster, which one that is newer than the API server may never do.
          readinessProbe:
            httpGet:
              path: {{ hasPrefix "v1.30." $tag | ternary "/healthz" "/readyz" }}
              port: {{ $ports.scheduler }}
              scheme: HTTPS
            periodSeconds: 2
            timeoutSeconds: 10
          resources: {{ toJson .Values.scheduler.resources }}
          securityContext: {{- include "gpuyard.unprivileged" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: config
              mountPath: /etc/gpuyard
        {{- end }}
      volumes:
        {{- if $shares }}
        - name: config
          configMap:
            name: {{ $name }}
        {{- end }}
        {{- include "gpuyard.metricsVolume" . | nindent 8 }}
{{- if ne (toString .Values.controller.podDisruptionBudget) "false" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "gpuyard.selector" . | nindent 6 }}
      app.kubernetes.io/component: controller
{{- end }}
{{- if and $shares .Values.controller.gpushareRoutes }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "gpuyard.prefix" . }}-gpushare
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
spec:
  type: NodePort
  # A pod's filter and bind must reach the same replica, which holds its reservation.
  sessionAffinity: ClientIP
  selector: {{- include "gpuyard.selector" . | nindent 4 }}
    app.kubernetes.io/component: controller
  ports:
    - port: 12345
      nodePort: 32766
{{- end }}
{{- end }}
