apiVersion: v1
kind: Service
metadata:
  name: lrn
  labels: { app.kubernetes.io/name: lrn }
spec:
  selector: { app.kubernetes.io/name: lrn }
  ports:
    - { name: http, port: 8000, targetPort: http }
