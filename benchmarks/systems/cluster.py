"""Two nodes on one etcd, with one replica, so that the second lacks what is put on the first."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from benchmarks.cases import Opener, System, handing
from benchmarks.processes import LOOPBACK, Place, answers, free_port, scratch, server
from benchmarks.systems.ours import Service, service


class Nodes(NamedTuple):
    holder: Service
    other: Service


@contextmanager
def _etcd(place: Place) -> Iterator[str]:
    port = free_port()
    url, peers = f"http://{LOOPBACK}:{port}", f"http://{LOOPBACK}:{free_port()}"
    command = ["etcd", "--name", "only", "--data-dir", place.disk / "etcd"]
    command += ["--listen-client-urls", url, "--advertise-client-urls", url]
    command += ["--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers]
    command += ["--initial-cluster", f"only={peers}"]
    with server(command, place, partial(answers, port, "/health")):
        yield url


@contextmanager
def _node(parent: Place, etcd: str) -> Iterator[Service]:
    port = free_port()
    flags = ("--etcd", etcd, "--advertise", f"http://{LOOPBACK}:{port}", "--replicas", 1)
    with scratch(parent) as place, service(place, *flags, port=port) as node:
        yield node


@contextmanager
def _serve(place: Place) -> Iterator[Opener[Nodes]]:
    with _etcd(place) as etcd, _node(place, etcd) as holder, _node(place, etcd) as other:
        yield handing(Nodes(holder, other))


CLUSTER = System("cluster", _serve, programs=("etcd",))
