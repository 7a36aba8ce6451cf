# promtool test rules alerts_test.yaml
rule_files: [alerts.yaml]

tests:
  - name: a restart is not an outage
    interval: 1m
    input_series:
      - {series: 'up{job="tensorwell", instance="a"}', values: 1 0 1 1 1}
      - {series: 'up{job="tensorwell", instance="b"}', values: 1 0 0 0 0}
      - {series: 'up{job="other", instance="c"}', values: 0x4}
    alert_rule_test:
      - {alertname: TensorwellDown, eval_time: 2m}
      - alertname: TensorwellDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: tensorwell, instance: b}
            exp_annotations: &down
              summary: The service does not answer. Processes that map the store carry on.

  - name: having no target at all is an outage
    interval: 1m
    alert_rule_test:
      - alertname: TensorwellDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: tensorwell}
            exp_annotations: *down

  - name: neither the pool nor a cluster's cache makes a store full
    interval: 1m
    input_series:
      - {series: 'tensorwell_capacity_bytes{instance="full"}', values: 100x70}
      - {series: 'tensorwell_memory_bytes{instance="full", state="named"}', values: 90x70}
      - {series: 'tensorwell_memory_bytes{instance="full", state="held"}', values: 5x70}
      - {series: 'tensorwell_capacity_bytes{instance="holding"}', values: 100x70}
      - {series: 'tensorwell_memory_bytes{instance="holding", state="named"}', values: 10x70}
      - {series: 'tensorwell_memory_bytes{instance="holding", state="held"}', values: 60x70}
      - {series: 'tensorwell_memory_bytes{instance="holding", state="pooled"}', values: 25x70}
      - {series: 'tensorwell_capacity_bytes{instance="node"}', values: 100x70}
      - {series: 'tensorwell_memory_bytes{instance="node", state="held"}', values: 99x70}
      - {series: 'tensorwell_cluster_connected{instance="node"}', values: 1x70}
    alert_rule_test:
      - {alertname: TensorwellNearlyFull, eval_time: 9m}
      - alertname: TensorwellNearlyFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: full}
            exp_annotations:
              summary: >-
                95% of the capacity is in use.
                Delete tensors, give them a ttl, or raise the capacity.
      - {alertname: TensorwellMemoryHeld, eval_time: 59m}
      - alertname: TensorwellMemoryHeld
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, instance: holding}
            exp_annotations:
              summary: >-
                60% of the capacity has no name.
                `tensorwell holders` shows who keeps it.

  - name: a team near its limit is noticed, and a full cache is not
    interval: 1m
    input_series:
      - {series: 'tensorwell_limit_bytes{prefix="team/", evict="false"}', values: 100x15}
      - {series: 'tensorwell_limit_used_bytes{prefix="team/", evict="false"}', values: 95x15}
      - {series: 'tensorwell_limit_bytes{prefix="cache/", evict="true"}', values: 100x15}
      - {series: 'tensorwell_limit_used_bytes{prefix="cache/", evict="true"}', values: 100x15}
    alert_rule_test:
      - alertname: TensorwellNearLimit
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, prefix: team/, evict: "false"}
            exp_annotations:
              summary: team/ uses 95% of its limit. `tensorwell du` shows what is large.

  - name: a single refusal is noticed, also as a counter's first sample, and then forgotten
    interval: 1m
    input_series:
      - series: tensorwell_errors_total{instance="a", route="/v1/batch", type="OutOfMemory"}
        values: 0x19 1x20
      - series: tensorwell_errors_total{instance="b", route="/v1/batch", type="OutOfMemory"}
        values: _x20 1x20
      - series: tensorwell_errors_total{instance="c", route="/v1/batch", type="NotFound"}
        values: 0+1x40
    alert_rule_test:
      - {alertname: TensorwellOutOfMemory, eval_time: 19m}
      - alertname: TensorwellOutOfMemory
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: &refused
              summary: A request was refused for lack of memory. Run `tensorwell doctor`.
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: *refused
      - {alertname: TensorwellOutOfMemory, eval_time: 32m}

  - name: only the service's own faults are failures
    interval: 1m
    input_series:
      - {series: 'tensorwell_requests_total{instance="a", status="200"}', values: 0+90x15}
      - {series: 'tensorwell_requests_total{instance="a", status="500"}', values: 0+10x15}
      - {series: 'tensorwell_requests_total{instance="b", status="404"}', values: 0+50x15}
      - {series: 'tensorwell_requests_total{instance="b", status="507"}', values: 0+50x15}
      - {series: 'tensorwell_requests_total{instance="b", status="503"}', values: 0+1x15}
    alert_rule_test:
      - {alertname: TensorwellFailingRequests, eval_time: 4m}
      - alertname: TensorwellFailingRequests
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: 10% of requests fail. See the service's log.

  - name: an election in etcd is not a disconnection
    interval: 1m
    input_series:
      - {series: 'tensorwell_cluster_connected{instance="a"}', values: 1 0 1 1}
      - {series: 'tensorwell_cluster_connected{instance="b"}', values: 1 0 0 0}
    alert_rule_test:
      - {alertname: TensorwellClusterDisconnected, eval_time: 1m}
      - alertname: TensorwellClusterDisconnected
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: b}
            exp_annotations:
              summary: This node cannot reach etcd's quorum, so only its local names work.

  - name: a lost node is reported once for the cluster, until the new size is an hour old
    interval: 1m
    input_series:
      - {series: 'tensorwell_cluster_members{job="tensorwell", instance="a"}', values: 3x4 2x80}
      - {series: 'tensorwell_cluster_members{job="tensorwell", instance="b"}', values: 3x4 2x80}
      - series: tensorwell_cluster_underreplicated{job="tensorwell", instance="a"}
        values: 0x4 7x9 0x9
      - series: tensorwell_cluster_underreplicated{job="tensorwell", instance="b"}
        values: 0x4 7x9 0x9
    alert_rule_test:
      - {alertname: TensorwellClusterShrank, eval_time: 9m}
      - alertname: TensorwellClusterShrank
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: tensorwell}
            exp_annotations:
              summary: Only 2 nodes are left. Run `tensorwell nodes`.
      - {alertname: TensorwellClusterShrank, eval_time: 70m}
      - {alertname: TensorwellUnderreplicated, eval_time: 9m}
      - alertname: TensorwellUnderreplicated
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: tensorwell}
            exp_annotations:
              summary: 7 tensors or groups have too few replicas. Add a node, or make room.
      - {alertname: TensorwellUnderreplicated, eval_time: 16m}
