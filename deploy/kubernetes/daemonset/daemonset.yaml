apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tensorwell
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tensorwell}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tensorwell}
    spec:
      # Otherwise the Service would set TENSORWELL_PORT to its own address.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30 # requests get 25 s to finish
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet creates a hostPath for root alone.
        - name: own-the-directory
          image: tensorwell:0.1.0
          command: [chown, "10001:10001", /dev/shm/tensorwell]
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 64Mi}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: store, mountPath: /dev/shm/tensorwell}
      containers:
        - name: tensorwell
          image: tensorwell:0.1.0
          env:
            - name: TENSORWELL_CAPACITY
              value: 4GiB # at most 9/10 of the node's /dev/shm and 3/4 of the memory limit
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
            requests: {cpu: 250m, memory: 5632Mi}
            limits: {memory: 5632Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /dev/shm/tensorwell}
      volumes:
        # The node's memory, which outlives this pod.
        - name: store
          hostPath: {path: /dev/shm/tensorwell, type: DirectoryOrCreate}
