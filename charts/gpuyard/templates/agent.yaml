apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpuyard.agent.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuyard.labels" . | nindent 4 }}
    app.kubernetes.io/component: agent
spec:
  selector:
    matchLabels: {{- include "gpuyard.selector" . | nindent 6 }}
      app.kubernetes.io/component: agent
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      annotations: {{- include "gpuyard.scrape" (list . 9400) | nindent 8 }}
      labels: {{- include "gpuyard.labels" . | nindent 8 }}
        app.kubernetes.io/component: agent
    spec:
      serviceAccountName: {{ include "gpuyard.agent.name" . }}
      priorityClassName: {{ .Values.agent.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ include "gpuyard.nodeSelector" .Values.agent.nodeSelector }}
      tolerations:
        - operator: Exists
      hostPID: true
      # It stays until the shares that are on their way have their cards.
      terminationGracePeriodSeconds: 30
      containers:
        - name: agent
          image: {{ include "gpuyard.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - agent
            - --root=/host
            - {{ printf "--state-dir=%s" .Values.stateDir | quote }}
            - {{ printf "--kubelet-dir=%s" .Values.kubeletDir | quote }}
            {{- if .Values.runtime.configure }}
            - --configure-runtime
            {{- end }}
            {{- if ne (toString .Values.runtime.validator) "false" }}
            - --nri-validator
            {{- end }}
            {{- if .Values.agent.readAsNode }}
            - --read-as-node
            {{- end }}
            {{- if .Values.metrics.tlsSecret }}
            - --metrics-tls=/metrics-tls
            {{- end }}
            {{- if .Values.metrics.cce }}
            - --cce-metrics
            {{- end }}
            {{- with .Values.driverRoot }}
            - {{ printf "--driver-root=%s" . | quote }}
            {{- end }}
          ports: {{- include "gpuyard.metricsPorts" (list . 9400) | nindent 12 }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: POD_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.uid
          # The probe fails only if the process has stopped answering for five minutes.
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          resources: {{ toJson .Values.agent.resources }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
            # SELinux's type for a container that manages its host.
            seLinuxOptions:
              type: spc_t
          # The default path would leave a file in the host's /dev.
          terminationMessagePath: /tmp/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: host
              mountPath: /host
              mountPropagation: HostToContainer
            # Device nodes may appear after the container has started.
            - name: dev
              mountPath: /dev
            - name: tmp
              mountPath: /tmp
            {{- if .Values.metrics.tlsSecret }}
            - name: metrics-tls
              mountPath: /metrics-tls
            {{- end }}
      volumes:
        - name: host
          hostPath:
            path: /
        - name: dev
          hostPath:
            path: /dev
        - name: tmp
          emptyDir: {}
        {{- include "gpuyard.metricsVolume" . | nindent 8 }}
