# Three members, from the image that deploy/cluster/etcd.Dockerfile builds.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tensorwell-etcd
spec:
  serviceName: tensorwell-etcd
  replicas: 3
  podManagementPolicy: Parallel # no member is ready without a second one
  selector:
    matchLabels: {app.kubernetes.io/name: tensorwell-etcd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tensorwell-etcd}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10002
        fsGroupChangePolicy: OnRootMismatch # etcd wants its own folder to stay private
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: tensorwell-etcd}
      containers:
        - name: etcd
          image: tensorwell-etcd:0.1.0
          env:
            - name: ETCD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: ETCD_LISTEN_CLIENT_URLS
              value: http://0.0.0.0:2379
            - name: ETCD_LISTEN_PEER_URLS
              value: http://0.0.0.0:2380
            - name: ETCD_ADVERTISE_CLIENT_URLS
              value: http://$(ETCD_NAME).tensorwell-etcd:2379
            - name: ETCD_INITIAL_ADVERTISE_PEER_URLS
              value: http://$(ETCD_NAME).tensorwell-etcd:2380
            - name: ETCD_INITIAL_CLUSTER
              value: "tensorwell-etcd-0=http://tensorwell-etcd-0.tensorwell-etcd:2380,\
                tensorwell-etcd-1=http://tensorwell-etcd-1.tensorwell-etcd:2380,\
                tensorwell-etcd-2=http://tensorwell-etcd-2.tensorwell-etcd:2380"
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
          readinessProbe:
            httpGet: {path: /health, port: client}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tensorwell-etcd
spec:
  selector: {app.kubernetes.io/name: tensorwell-etcd}
  clusterIP: None
  publishNotReadyAddresses: true # members must find each other to become ready
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tensorwell-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tensorwell-etcd}
---
# This etcd has no password, and holds the token that nodes send each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tensorwell-etcd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tensorwell-etcd}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: tensorwell}
      ports:
        - port: client
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: tensorwell-etcd}
