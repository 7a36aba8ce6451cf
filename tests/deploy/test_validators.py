"""Each file in deploy/, judged by the tool that it is written for. None needs a daemon."""

import os
import shutil
import sys

import pytest
import yaml
from containers import compose_command, run
from manifests import DEPLOY, containers_of, environment_of

pytestmark = pytest.mark.validate

OLDEST_KUBERNETES = "1.29"  # the first with native sidecars


def each(pattern):
    paths = sorted(DEPLOY.glob(pattern))
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(DEPLOY)))


def rendered(folder):
    done = run("kustomize", "build", folder)
    assert done.stderr == ""
    return done.stdout


@each("**/compose.yaml")
def test_compose(path):
    environment = os.environ | {"TENSORWELL_TOKEN": "token"}
    assert run(*compose_command(), "-f", path, "config", "-q", env=environment).stderr == ""


def test_the_compose_cluster_has_no_default_token():
    done = run(*compose_command(), "-f", DEPLOY / "cluster/compose.yaml", "config", check=False)
    assert done.returncode
    assert "TENSORWELL_TOKEN" in done.stderr


@each("kubernetes/*")
@pytest.mark.parametrize("version", [["-k", OLDEST_KUBERNETES], []], ids=["oldest", "newest"])
def test_kubernetes(path, version, tmp_path):
    (tmp_path / "all.yaml").write_text(rendered(path))
    done = run("kubernetes-validate", "--strict", "--quiet", *version, tmp_path / "all.yaml")
    assert done.stdout + done.stderr == ""  # a kind that it does not know is only a warning


def test_the_cluster_overlay_points_every_node_at_every_member_of_etcd():
    documents = yaml.safe_load_all(rendered(DEPLOY / "kubernetes/cluster"))
    specs = {document["kind"]: document["spec"] for document in documents}
    node = containers_of(specs["DaemonSet"]["template"]["spec"])["tensorwell"]
    etcd = specs["StatefulSet"]
    members = [f"tensorwell-etcd-{n}.{etcd['serviceName']}" for n in range(etcd["replicas"])]

    settings = environment_of(node)
    assert settings["TENSORWELL_ETCD"] == ",".join(f"http://{host}:2379" for host in members)
    assert environment_of(etcd["template"]["spec"]["containers"][0])["ETCD_INITIAL_CLUSTER"] == (
        ",".join(f"{host.split('.')[0]}=http://{host}:2380" for host in members)
    )
    names = [variable["name"] for variable in node["env"]]
    assert {"TENSORWELL_CAPACITY", "TENSORWELL_TOKEN"} < set(names)
    assert names.index("POD_IP") < names.index("TENSORWELL_ADVERTISE")  # or it is not expanded


def test_systemd(tmp_path):
    units = shutil.copytree(DEPLOY / "systemd", tmp_path / "units")
    service = units / "tensorwell.service"
    service.write_text(service.read_text().replace("/opt/tensorwell", sys.prefix))  # it must exist
    done = run(
        "systemd-analyze", "verify", "--recursive-errors=no", service, *units.glob("*.mount")
    )
    assert done.stdout + done.stderr == ""

    (tmp_path / "etc").mkdir()
    run("systemd-sysusers", f"--root={tmp_path}", "--dry-run", units / "tensorwell.conf")


def test_prometheus():
    run("promtool", "check", "rules", "--lint-fatal", DEPLOY / "prometheus/alerts.yaml")
    run("promtool", "test", "rules", DEPLOY / "prometheus/alerts_test.yaml")
