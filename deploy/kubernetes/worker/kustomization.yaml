# The example worker, attached to its node's store. Apply ../daemonset or ../cluster first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - ../../worker
