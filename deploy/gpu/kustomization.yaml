apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - { name: lrn-service, newTag: cuda }
patches:
  - path: deployment.yaml
  - path: autoscaler.yaml
