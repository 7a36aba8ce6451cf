"""Names that are the same on every node. etcd says which version is current, and who holds it."""

PEER_PATH = "/v1/peer/"
