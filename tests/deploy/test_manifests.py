"""What no validator can know: that the files in deploy/ agree with the service."""

import re
import tomllib
from typing import NamedTuple

import pytest
from manifests import DEPLOY, containers_of, environment_of, load, pod_of, unit

from harness import ROOT, eventually, free_port
from tensorwell_core.memory import host
from tensorwell_core.sizes import parse_size
from tensorwell_service.settings import Settings

FILES = [path for path in DEPLOY.rglob("*") if path.is_file() and path.suffix != ".pyc"]
SERVING_PODS = ["sidecar/deployment.yaml", "daemonset/daemonset.yaml"]


class Deployment(NamedTuple):
    settings: dict
    tmpfs: str
    memory_limits: list
    """Of the service, and of each worker that allocates in its store."""
    grace: str | int


def size_in(mount_options):
    return re.search(r"size=(\w+)", mount_options)[1]


def compose():
    file = load("compose.yaml")
    service = file["services"]["tensorwell"]
    tmpfs = size_in(file["volumes"]["store"]["driver_opts"]["o"])
    limits = [container["mem_limit"] for container in file["services"].values()]
    return Deployment(service["environment"], tmpfs, limits, service["stop_grace_period"])


def compose_node(name):
    node = load("cluster/compose.yaml")["services"][name]
    limits = [node["mem_limit"]]
    return Deployment(node["environment"], node["shm_size"], limits, node["stop_grace_period"])


def kubernetes(service_path, worker_path):
    pod = pod_of(service_path)
    service = containers_of(pod)["tensorwell"]
    worker = containers_of(pod_of(worker_path))["worker"]
    limits = [container["resources"]["limits"]["memory"] for container in (service, worker)]
    limits.append(service["resources"]["requests"]["memory"])  # the node must really have it
    tmpfs = pod["volumes"][0].get("emptyDir", {}).get("sizeLimit", "1Ei")  # or it is the node's
    return Deployment(environment_of(service), tmpfs, limits, pod["terminationGracePeriodSeconds"])


def systemd():
    service, tmpfs = unit("tensorwell.service"), size_in(unit("run-tensorwell.mount")["Options"])
    return Deployment(service, tmpfs, [service["MemoryMax"]], service["TimeoutStopSec"])


DEPLOYMENTS = {
    "compose": compose(),
    **{name: compose_node(name) for name in ("node1", "node2", "node3")},
    "sidecar": kubernetes("sidecar/deployment.yaml", "sidecar/deployment.yaml"),
    "daemonset": kubernetes("daemonset/daemonset.yaml", "worker/deployment.yaml"),
    "systemd": systemd(),
}
each_deployment = pytest.mark.parametrize("deployment", DEPLOYMENTS.values(), ids=DEPLOYMENTS)


@each_deployment
def test_the_capacity_is_most_of_what_the_store_itself_finds_safe(deployment, monkeypatch):
    tmpfs, memory = parse_size(deployment.tmpfs), min(map(parse_size, deployment.memory_limits))
    monkeypatch.setattr(host, "filesystem_room", lambda path: host.Room(tmpfs, tmpfs, ""))
    monkeypatch.setattr(host, "memory_room", lambda: host.Room(memory, memory, ""))
    safe = host.default_capacity("/dev/shm")
    assert 0.8 * safe < parse_size(deployment.settings["TENSORWELL_CAPACITY"]) <= safe


@each_deployment
def test_the_service_may_drain_before_it_is_killed(deployment):
    assert int(str(deployment.grace).removesuffix("s")) > Settings().drain_seconds


def test_every_variable_is_a_setting():
    text = "".join(path.read_text() for path in [*FILES, ROOT / "Dockerfile"])
    used = {name.lower() for name in re.findall(r"TENSORWELL_([A-Z_]+)", text)}
    assert used - set(Settings.model_fields) == {"url"}  # which is the client's


@pytest.mark.parametrize("path", SERVING_PODS)
def test_a_pod_has_probes_that_answer_and_its_token_from_a_secret(path, http):
    pod = pod_of(path)
    service = containers_of(pod)["tensorwell"]
    assert service["ports"] == [{"name": "http", "containerPort": Settings().port}]
    del http.headers["authorization"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert http.get(service[probe]["httpGet"]["path"]).status_code == 200
    [token] = [item for item in service["env"] if item["name"] == "TENSORWELL_TOKEN"]
    assert "secretKeyRef" in token["valueFrom"]
    assert pod["enableServiceLinks"] is False


def test_kubernetes_runs_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    text = "".join(path.read_text() for path in DEPLOY.glob("kubernetes/*/*.yaml"))
    assert set(re.findall(r"image: \S+:(\S+)", text)) == {version}


def test_the_unit_keeps_its_store_where_removeipc_does_not_look():
    directory = unit("tensorwell.service")["TENSORWELL_DIR"]
    assert directory == unit("run-tensorwell.mount")["Where"]
    assert not directory.startswith("/dev/")


def alerts():
    return [rule for group in load("prometheus/alerts.yaml")["groups"] for rule in group["rules"]]


def test_the_alerts_use_series_that_a_node_exports(serve):
    absent_etcd = f"http://127.0.0.1:{free_port()}"
    with serve("--etcd", absent_etcd, "--advertise", "http://127.0.0.1:8470").http() as http:
        http.put("/v1/limits", json={"prefix": "team/", "size": 1}).raise_for_status()
        assert http.post("/v1/tensors", json={"shape": [1 << 45]}).status_code == 507
        eventually(lambda: 'status="507"' in http.get("/metrics").text)
        exported = http.get("/metrics").text
    expressions = " ".join(alert["expr"] for alert in alerts())
    for name in set(re.findall(r"tensorwell_\w+", expressions)):
        assert re.search(rf"^{name}\b", exported, re.MULTILINE), name
    for name, label in set(re.findall(r'(tensorwell_\w+)\{(\w+="\w+")', expressions)):
        assert re.search(rf"^{name}\{{.*{label}", exported, re.MULTILINE), (name, label)


def test_every_alert_is_seen_to_fire_and_is_documented():
    tests = load("prometheus/alerts_test.yaml")["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    names = {alert["alert"] for alert in alerts()}
    assert {case["alertname"] for case in cases if "exp_alerts" in case} == names
    assert set(re.findall(r"`(Tensorwell\w+)`", (ROOT / "docs/deployment.md").read_text())) == names


def test_workers_have_a_temporary_folder_for_records():
    folder = "/tmp"
    assert folder in load("compose.yaml")["services"]["worker"]["tmpfs"]
    for pod in map(pod_of, ("sidecar/deployment.yaml", "worker/deployment.yaml")):
        mounts = containers_of(pod)["worker"]["volumeMounts"]
        [name] = [mount["name"] for mount in mounts if mount["mountPath"] == folder]
        assert {"name": name, "emptyDir": {}} in pod["volumes"]
