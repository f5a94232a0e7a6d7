apiVersion: apps/v1
kind: Deployment
metadata:
  name: lrn
spec:
  # An extra pod would wait for ever in a cluster with no spare GPU.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: lrn
          resources:
            requests: { memory: 4Gi }
            limits: { memory: 4Gi, nvidia.com/gpu: 1 }
