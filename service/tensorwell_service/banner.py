"""What the service prints once it listens: where it is, and a command to try."""

import shlex

from tensorwell_core.sizes import format_size
from tensorwell_service.settings import Settings

_EXAMPLE = '{"shape": [2, 3], "ttl": 600}'
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def banner(settings: Settings, capacity: int, certified_names: list[str]) -> str:
    """The command reads the token from its file, so the banner is safe in a log."""
    token = f'-H "Authorization: Bearer $(cat {shlex.quote(f"{settings.dir}/token")})" '
    target = shlex.join(_curl_target(settings, certified_names))
    lines = [
        f"Tensorwell is serving at {address(settings)}",
        f"  directory  {settings.dir}",
        f"  capacity   {format_size(capacity)}",
    ]
    if not settings.uds:
        lines.append(f"  dashboard  {_url(settings, _reachable_host(settings))}/")
    lines += ["Try it:", f"  curl {token if settings.auth else ''}{target} -d '{_EXAMPLE}'"]
    return "\n".join(lines)


def address(settings: Settings) -> str:
    return f"unix://{settings.uds}" if settings.uds else _url(settings, settings.host)


def _curl_target(settings: Settings, names: list[str]) -> list[str]:
    if settings.uds:
        return ["--unix-socket", settings.uds, "http://localhost/v1/tensors"]
    host = _reachable_host(settings)
    options = ["--cacert", str(settings.tls_cert.absolute())] if settings.tls_cert else []
    if names and host not in names:  # ask by a name that it has, wherever DNS would lead
        options += ["--connect-to", f"::{_bracketed(host)}:"]
        host = names[0].replace("*", "tensorwell")
    return [*options, f"{_url(settings, host)}/v1/tensors"]


def _reachable_host(settings: Settings) -> str:
    return _WILDCARDS.get(settings.host, settings.host)


def _url(settings: Settings, host: str) -> str:
    return f"{'https' if settings.tls_cert else 'http'}://{_bracketed(host)}:{settings.port}"


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
