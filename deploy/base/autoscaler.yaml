apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: lrn
  labels: { app.kubernetes.io/name: lrn }
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: lrn }
  minReplicas: 2
  maxReplicas: 10
  # Not memory: the budget holds that steady whatever the load.
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
