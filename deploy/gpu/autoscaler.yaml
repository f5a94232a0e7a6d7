apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: lrn
spec:
  maxReplicas: 4
