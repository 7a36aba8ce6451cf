apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tensorwell
spec:
  template:
    spec:
      containers:
        - name: tensorwell
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: TENSORWELL_ADVERTISE
              value: http://$(POD_IP):8470 # with IPv6: http://[$(POD_IP)]:8470
            - name: TENSORWELL_ETCD
              value: "http://tensorwell-etcd-0.tensorwell-etcd:2379,\
                http://tensorwell-etcd-1.tensorwell-etcd:2379,\
                http://tensorwell-etcd-2.tensorwell-etcd:2379"
            - name: TENSORWELL_REPLICAS
              value: "2"
