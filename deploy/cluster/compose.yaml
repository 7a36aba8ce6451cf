# Three nodes and an etcd on one machine, to try a cluster out:
#   export TENSORWELL_TOKEN=$(openssl rand -hex 24)
#   docker compose up --detach --wait
name: tensorwell-cluster

x-container: &container
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 30s # requests get 25 s to finish
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Each node keeps its store in its own /dev/shm, so stopping one is like losing a machine.
x-node: &node
  <<: *container
  image: tensorwell
  shm_size: 1280m
  mem_limit: 1536m
  depends_on:
    etcd:
      condition: service_healthy

x-settings: &settings
  TENSORWELL_CAPACITY: 1GiB # at most 9/10 of shm_size and 3/4 of mem_limit
  TENSORWELL_TOKEN: ${TENSORWELL_TOKEN:?choose the token that clients will send to any node}
  TENSORWELL_ETCD: http://etcd:2379
  TENSORWELL_REPLICAS: "2"
  TENSORWELL_URL: http://127.0.0.1:8470 # so that commands run in a node see the cluster

services:
  etcd:
    <<: *container
    image: tensorwell-etcd
    build:
      dockerfile: etcd.Dockerfile
    # It has no password, so its port is not published.
    environment:
      ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd:2379
    volumes: ["etcd:/data"]
    healthcheck:
      test: [CMD, etcdctl, endpoint, health]
      interval: 5s

  node1:
    <<: *node
    build: ../..
    environment:
      <<: *settings
      TENSORWELL_ADVERTISE: http://node1:8470
    ports: ["127.0.0.1:8471:8470"]

  node2:
    <<: *node
    environment:
      <<: *settings
      TENSORWELL_ADVERTISE: http://node2:8470
    ports: ["127.0.0.1:8472:8470"]

  node3:
    <<: *node
    environment:
      <<: *settings
      TENSORWELL_ADVERTISE: http://node3:8470
    ports: ["127.0.0.1:8473:8470"]

volumes:
  etcd:
