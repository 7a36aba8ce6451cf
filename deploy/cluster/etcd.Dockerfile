# Debian's etcd, which is the one that `make test-cluster` is run against.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends etcd-server etcd-client \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10002 -g 10002 -m 700 /data
# By default etcd keeps every revision for ever, and refuses writes once they fill its quota.
ENV ETCD_DATA_DIR=/data/etcd \
    ETCD_AUTO_COMPACTION_RETENTION=10m
USER 10002:10002
EXPOSE 2379 2380
CMD ["etcd"]
