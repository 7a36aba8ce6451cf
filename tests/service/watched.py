"""A server whose log, metrics and workers the tests can see."""

import json
import subprocess
import sys
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from harness import Server, eventually

READ_TOKEN = "only-for-reading-7c1e"


class Watched(Server):
    def __init__(self, directory, folder, *flags, **options):
        self.log = folder / "log"
        with self.log.open("a") as stderr:
            super().__init__(directory, "--log-format", "json", *flags, stderr=stderr, **options)

    def events(self, **wanted):
        events = map(json.loads, self.log.read_text().split("\n")[:-1])
        return [event for event in events if wanted.items() <= event.items()]

    def event_of(self, response):
        [event] = eventually(lambda: self.events(request_id=response.headers["x-request-id"]))
        return event

    def workers(self):
        pid = self.process.pid
        return sorted(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    def paste_banner(self):
        """The JSON that its command prints."""
        command = self.banner.splitlines()[-1]
        environment = {"PATH": "/usr/local/bin:/usr/bin:/bin"}
        done = subprocess.run(
            ["sh", "-c", command], capture_output=True, env=environment, check=True, timeout=60
        )
        return json.loads(done.stdout)


class Metrics:
    def __init__(self, client):
        self.text = client.get("/metrics").raise_for_status().text
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        return sum(sample.value for sample in self.of(name, **labels))

    def of(self, name, **labels):
        named = (sample for sample in self.samples if sample.name == f"tensorwell_{name}")
        return [sample for sample in named if labels.items() <= sample.labels.items()]


def refusal(directory, *flags):
    """The one line with which `tensorwell serve` refuses to start."""
    command = [sys.executable, "-m", "tensorwell_service", "serve", "--dir", directory, "--port", 0]
    done = subprocess.run(
        list(map(str, [*command, *flags])), capture_output=True, text=True, timeout=60, check=False
    )
    assert done.returncode
    assert not done.stdout
    [line] = done.stderr.splitlines()
    return line


def patched(code):
    """A command for a server that runs `code` first."""
    return [sys.executable, "-c", f"{code}\nfrom tensorwell_service.cli import main\nmain()"]
