# For targets that Prometheus scrapes as the job `tensorwell`.
groups:
  - name: tensorwell
    rules:
      - alert: TensorwellDown
        expr: up{job="tensorwell"} == 0 or absent(up{job="tensorwell"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The service does not answer. Processes that map the store carry on.

      # A cluster's node fills its memory with cached copies on purpose, and reports them as held.
      - alert: TensorwellNearlyFull
        expr: |
          sum without (state) (tensorwell_memory_bytes{state=~"named|held"})
            / tensorwell_capacity_bytes > 0.9
          unless tensorwell_cluster_connected
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the capacity is in use.
            Delete tensors, give them a ttl, or raise the capacity.

      - alert: TensorwellMemoryHeld
        expr: |
          sum without (state) (tensorwell_memory_bytes{state="held"})
            / tensorwell_capacity_bytes > 0.5
          unless tensorwell_cluster_connected
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the capacity has no name.
            `tensorwell holders` shows who keeps it.

      # A cache is meant to be full.
      - alert: TensorwellNearLimit
        expr: tensorwell_limit_used_bytes{evict="false"} / (tensorwell_limit_bytes > 0) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.prefix }} uses {{ $value | humanizePercentage }} of its limit.
            `tensorwell du` shows what is large.

      # A route's counter can appear with a refusal already counted, which increase() cannot see.
      - alert: TensorwellOutOfMemory
        expr: |
          count without (route, type) (
            increase(tensorwell_errors_total{type="OutOfMemory"}[10m]) > 0
            or (
              tensorwell_errors_total{type="OutOfMemory"} > 0
              unless last_over_time(tensorwell_errors_total{type="OutOfMemory"}[1h] offset 10m)
            )
          )
        labels: {severity: warning}
        annotations:
          summary: A request was refused for lack of memory. Run `tensorwell doctor`.

      - alert: TensorwellFailingRequests
        expr: |
          sum without (route, method, status) (
            rate(tensorwell_requests_total{status=~"5..", status!="507"}[5m])
          ) / sum without (route, method, status) (rate(tensorwell_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail. See the service's log."

  - name: tensorwell-cluster
    rules:
      - alert: TensorwellClusterDisconnected
        expr: tensorwell_cluster_connected == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: This node cannot reach etcd's quorum, so only its local names work.

      - alert: TensorwellClusterShrank
        expr: |
          max without (instance, pod) (tensorwell_cluster_members)
            < max without (instance, pod) (max_over_time(tensorwell_cluster_members[1h]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value }} nodes are left. Run `tensorwell nodes`.

      - alert: TensorwellUnderreplicated
        expr: max without (instance, pod) (tensorwell_cluster_underreplicated) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value }} tensors or groups have too few replicas. Add a node, or make room.
