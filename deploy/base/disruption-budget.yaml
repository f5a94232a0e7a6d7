apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lrn
  labels: { app.kubernetes.io/name: lrn }
spec:
  maxUnavailable: 1
  # A pod that never becomes ready must not block the drain of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: lrn }
