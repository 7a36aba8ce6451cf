# The stores of ../daemonset, joined into a cluster by an etcd of their own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../daemonset
  - etcd.yaml
patches:
  - path: join.yaml
