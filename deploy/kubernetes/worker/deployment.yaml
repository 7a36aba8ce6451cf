apiVersion: apps/v1
kind: Deployment
metadata:
  name: example-worker
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: example-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: example-worker}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        supplementalGroups: [10001] # the store's group
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: tensorwell:0.1.0
          command: [python, /example/worker.py]
          env:
            - name: TENSORWELL_URL
              value: http://tensorwell:8470
            - name: TENSORWELL_TOKEN
              valueFrom:
                secretKeyRef: {name: tensorwell, key: token}
          # A tensor's memory counts against the container that allocated it, so the limit covers
          # the whole store. The DaemonSet's request has already reserved that on the node.
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 5632Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /dev/shm/tensorwell}
            - {name: example, mountPath: /example}
            - {name: tmp, mountPath: /tmp} # records wait here until their group is put
      volumes:
        - name: store
          hostPath: {path: /dev/shm/tensorwell, type: Directory}
        - name: tmp
          emptyDir: {}
        - name: example
          configMap: {name: example-worker}
