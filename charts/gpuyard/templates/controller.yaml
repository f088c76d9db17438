{{- if .Values.controller.enabled }}
{{- $name := include "gpuyard.controller.name" . }}
{{- $shares := include "gpuyard.shares" . }}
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
      - urlPrefix: http://127.0.0.1:8080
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
  selector:
    matchLabels: {{- include "gpuyard.selector" . | nindent 6 }}
      app.kubernetes.io/component: controller
  template:
    metadata:
      annotations: {{- include "gpuyard.scrape" . | nindent 8 }}
      labels: {{- include "gpuyard.labels" . | nindent 8 }}
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ .Values.controller.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.controller.nodeSelector | toJson }}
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
          ports:
            - name: metrics
              containerPort: 9400
            - name: webhook
              containerPort: 8443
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
        {{- if $shares }}
        - name: scheduler
          {{- $tag := .Values.scheduler.image.tag | default (regexFind "v[0-9]+\\.[0-9]+\\.[0-9]+" .Capabilities.KubeVersion.Version) }}
          image: {{ printf "%s:%s" .Values.scheduler.image.repository $tag | quote }}
          command: [kube-scheduler, --config=/etc/gpuyard/scheduler.yaml, --secure-port=0]
          resources: {{ toJson .Values.scheduler.resources }}
          securityContext: {{- include "gpuyard.unprivileged" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: config
              mountPath: /etc/gpuyard
      volumes:
        - name: config
          configMap:
            name: {{ $name }}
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
