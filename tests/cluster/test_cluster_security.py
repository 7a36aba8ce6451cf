"""TLS and passwords towards etcd, and TLS and a token between nodes."""

import ssl
import subprocess

import pytest
from nodes import Cluster, Etcd

import tensorwell as tw
from harness import eventually

pytestmark = pytest.mark.cluster


def test_a_cluster_with_every_door_locked(tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    names = ["-subj", "/O=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", cert]
    subprocess.run([*request.split(), *names, *files], check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=cert)
    trust.load_cert_chain(cert, key)
    monkeypatch.setenv("TENSORWELL_CA", str(cert))

    etcd_flags = ["--cert-file", cert, "--key-file", key, "--trusted-ca-file", cert]
    with Etcd(flags=[*etcd_flags, "--client-cert-auth"], verify=trust) as etcd:
        etcd.call("auth/user/add", name="root", password="secret")
        etcd.call("auth/role/add", name="root")
        etcd.call("auth/user/grant", user="root", role="root")
        assert "error" not in etcd.call("auth/enable")
        flags = ["--etcd-ca", cert, "--etcd-cert", cert, "--etcd-key", key, "--etcd-user", "root"]
        flags += ["--etcd-password", "secret", "--cluster-token", "between-nodes"]
        with Cluster(etcd, *flags, "--tls-cert", cert, "--tls-key", key) as cluster:
            first, second = cluster.grow_to(2)
            first.remote.put("cluster/x", [1])
            assert (second.url[:6], second.replicas()) == ("https:", 1)

            etcd.members[0].kill()  # it forgets the nodes' logins
            etcd.members[0].start()
            etcd.wait_until_healthy()
            assert second.remote.read("cluster/x").tolist() == [1]
            eventually(lambda: len(first.members()) == 2)

            stranger = cluster.add("--etcd-password", "wrong")
            with pytest.raises(tw.Unavailable, match="invalid user ID or password"):
                stranger.remote.read("cluster/x")
            stranger.stop()
            stranger.flags[-2:] = ["--cluster-token", "wrong"]
            stranger.start()
            with pytest.raises(tw.Unavailable, match="cluster's token"):
                stranger.remote.read("cluster/x")
