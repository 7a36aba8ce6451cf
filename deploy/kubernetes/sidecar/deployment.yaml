apiVersion: apps/v1
kind: Deployment
metadata:
  name: example-with-sidecar
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: example-with-sidecar}
  template:
    metadata:
      labels: {app.kubernetes.io/name: example-with-sidecar}
    spec:
      # Otherwise a Service called `tensorwell` would set TENSORWELL_PORT to its own address.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45 # the worker stops first, and then requests get 25 s
      securityContext:
        runAsNonRoot: true
        supplementalGroups: [10001] # the store's group, so containers can run as any user
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # As a native sidecar, it is up before the worker starts and stops after it.
        - name: tensorwell
          restartPolicy: Always
          image: tensorwell:0.1.0
          env:
            - name: TENSORWELL_CAPACITY
              value: 2GiB # at most 9/10 of the volume's sizeLimit and 3/4 of the memory limit
            - name: TENSORWELL_GROUP
              value: "10001"
            - name: TENSORWELL_TOKEN
              valueFrom:
                secretKeyRef: {name: tensorwell, key: token}
          ports:
            - {name: http, containerPort: 8470}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 3Gi}
            limits: {memory: 3Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: memory, mountPath: /dev/shm}
      containers:
        - name: worker
          image: tensorwell:0.1.0
          command: [python, /example/worker.py]
          env:
            - name: TENSORWELL_TOKEN
              valueFrom:
                secretKeyRef: {name: tensorwell, key: token}
          # A tensor's memory counts against the container that allocated it, so the limit covers
          # the whole store. The sidecar's request has already reserved that on the node.
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 3Gi}
          securityContext:
            runAsUser: 1000
            runAsGroup: 1000
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: memory, mountPath: /dev/shm}
            - {name: example, mountPath: /example}
            - {name: tmp, mountPath: /tmp} # records wait here until their group is put
      volumes:
        - name: memory
          emptyDir: {medium: Memory, sizeLimit: 2560Mi}
        - name: tmp
          emptyDir: {}
        - name: example
          configMap: {name: example-worker}
