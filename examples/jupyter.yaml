# TensorFlow's Jupyter on a quarter of a card, at http://NODE:30888. Its token is in `kubectl logs deployment/jupyter`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jupyter
spec:
  selector:
    matchLabels: { app: jupyter }
  template:
    metadata:
      labels: { app: jupyter }
    spec:
      containers:
        - name: jupyter
          image: tensorflow/tensorflow:2.17.0-gpu-jupyter
          ports:
            - containerPort: 8888
          resources:
            limits:
              nvidia.com/gpu: 0.25
---
apiVersion: v1
kind: Service
metadata:
  name: jupyter
spec:
  type: NodePort
  selector: { app: jupyter }
  ports:
    - port: 8888
      nodePort: 30888
