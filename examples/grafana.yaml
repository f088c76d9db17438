# Opens the Grafana of kube-prometheus-stack at http://NODE:30300. Apply it in Grafana's namespace.
# The chart's metrics.dashboard puts gpuyard's dashboard there.
apiVersion: v1
kind: Service
metadata:
  name: grafana-nodeport
spec:
  type: NodePort
  selector:
    app.kubernetes.io/name: grafana
  ports:
    - port: 80
      targetPort: 3000
      nodePort: 30300
