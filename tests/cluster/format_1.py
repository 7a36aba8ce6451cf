"""A cluster of format 1: the code that wrote it, and what it wrote.

With `tests` on PYTHONPATH, running this file makes the fixture anew.
"""

import json
import shutil
import subprocess
import tempfile
from base64 import b64decode
from contextlib import ExitStack

from nodes import NODE_SECONDS, Etcd, encode

from harness import ROOT, Server, eventually, free_port, run_python, shared_folder

COMMIT = "8730b50"
FIXTURE = ROOT / "tests/fixtures/cluster-format-1"
PACKAGES = ("core", "clients", "service")

FILL = """
    store = tw.connect(sys.argv[1], sys.argv[2])
    store.put("cluster/matrix", np.zeros(1))
    store.put("cluster/matrix", np.arange(12, dtype=np.float32).reshape(3, 4))
    store.full(2, 1.5, dtype="bfloat16", name="cluster/données", ttl=100 * 365 * 86_400)
    store.randint(0, 10, (4,), seed=(1 << 64) - 1, name="cluster/seeded")
    weight = np.arange(6, dtype=np.float16)
    members = {"weight": weight, "tied": weight, "step": np.int64(7)}
    store.put_group("cluster/model", members, key="v1")
    store.put("cluster/deleted", [1])
    store.delete("cluster/deleted")
    store.put("local", [1, 2])
"""


def unpack(folder):
    """The environment in which Python imports that commit, or None if git does not have it."""
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", COMMIT, *PACKAGES], capture_output=True, check=False
    )
    if archive.returncode:
        return None
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": ":".join(f"{folder}/{package}" for package in PACKAGES)}


def serve(directory, etcd, name, environment):
    port = free_port()
    flags = ["--etcd", etcd.urls, "--advertise", f"http://127.0.0.1:{port}", "--cluster-name", name]
    flags += ["--node-seconds", NODE_SECONDS, "--capacity", "16MiB"]
    return Server(directory, *flags, port=port, env=environment)


def load_keys(etcd, name):
    """Into a new etcd, each at the revision that it had, since those are the versions."""
    keys, revision = json.loads((FIXTURE / "etcd.json").read_text()), 1
    while revision < max(entry["revision"] for entry in keys):
        due = [(f"/{name}/{e['key']}", e["value"]) for e in keys if e["revision"] == revision + 1]
        puts = [{"key": encode(key), "value": encode(value)} for key, value in due or [("-", "")]]
        answer = etcd.call("kv/txn", success=[{"request_put": put} for put in puts])
        revision = int(answer["header"]["revision"])


def dump_keys(etcd, name):
    found = etcd.call("kv/range", key=encode(f"/{name}/"), range_end=encode(f"/{name}0"))
    return [
        {
            "key": b64decode(pair["key"]).decode().removeprefix(f"/{name}/"),
            "value": b64decode(pair["value"]).decode(),
            "revision": int(pair["mod_revision"]),
        }
        for pair in found["kvs"]
        if "lease" not in pair
    ]


def _make(stack):
    environment = unpack(stack.enter_context(tempfile.TemporaryDirectory()))
    etcd, folder = stack.enter_context(Etcd()), stack.enter_context(shared_folder())
    nodes = [stack.enter_context(serve(folder / n, etcd, "old", environment)) for n in "abc"]
    run_python(FILL, nodes[0].url, nodes[0].token, env=environment)
    for node in nodes:  # one of them caches it
        with node.http() as http:
            http.get("/v1/groups/cluster/model").raise_for_status()
    eventually(lambda: any(entry["value"] == "cache" for entry in dump_keys(etcd, "old")))
    for node in nodes:  # together, or the survivors would make further replicas
        node.process.kill()
    keys = [entry for entry in dump_keys(etcd, "old") if entry["key"] != "token"]
    shutil.rmtree(FIXTURE, ignore_errors=True)
    for node in nodes:
        node.kill()
        run_python("tw.open(sys.argv[1]).close()", node.directory, env=environment)
        shutil.copytree(
            node.directory, FIXTURE / node.directory.name, ignore=shutil.ignore_patterns("token")
        )
    for ballast in FIXTURE.glob("*/store-*/ballast"):
        ballast.write_bytes(b"")  # a mebibyte of zeros
    (FIXTURE / "etcd.json").write_text(json.dumps(keys, indent=1) + "\n")


if __name__ == "__main__":
    with ExitStack() as stack:
        _make(stack)
