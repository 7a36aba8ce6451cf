# The example worker's program, for the pods that run it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: example-worker
    files: [worker.py]
