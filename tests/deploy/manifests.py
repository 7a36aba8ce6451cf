"""Reading the files in deploy/."""

import re

import yaml

from harness import ROOT

DEPLOY = ROOT / "deploy"


def load(path):
    return yaml.safe_load((DEPLOY / path).read_text())


def pod_of(path):
    return load(f"kubernetes/{path}")["spec"]["template"]["spec"]


def containers_of(pod):
    return {item["name"]: item for item in pod.get("initContainers", []) + pod["containers"]}


def environment_of(container):
    """The variables whose values are in the manifest itself."""
    return {item["name"]: item["value"] for item in container.get("env", []) if "value" in item}


def unit(name):
    """A systemd unit's settings, among which are those of its `Environment=` lines."""
    lines = (DEPLOY / "systemd" / name).read_text().splitlines()
    settings = (line.removeprefix("Environment=") for line in lines if line[:1].isalpha())
    return dict(setting.split("=", 1) for setting in settings)


def documented(words, language="sh"):
    """The one block of the manual's page that has these words."""
    page = (ROOT / "docs/deployment.md").read_text()
    [block] = [
        text for text in re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL) if words in text
    ]
    return block
