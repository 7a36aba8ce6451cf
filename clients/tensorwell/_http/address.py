"""Where a service is, and the proxy on the way there."""

import os
from base64 import b64encode
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from tensorwell import protocol
from tensorwell_core.errors import InvalidArgument

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Address(NamedTuple):
    scheme: str
    host: str
    port: int
    prefix: str = ""
    """The path under which a reverse proxy serves it, quoted and with no slash at the end."""
    socket_path: str | None = None

    @staticmethod
    def parse(url: str) -> "Address":
        """Its message does not repeat the URL, which may hold a password."""
        text = str(url).strip()
        try:
            if not text.startswith("unix:"):
                return _on_network(text)
            if path := text.removeprefix("unix:").removeprefix("//"):
                return Address("http", "localhost", 80, "", os.path.abspath(path))
        except (ValueError, KeyError):
            pass
        raise InvalidArgument(
            "a service's URL is http://host:port, https://host:port or unix:///path"
        )

    @property
    def authority(self) -> str:
        """What the Host header says."""
        return self.endpoint.removesuffix(f":{_DEFAULT_PORTS[self.scheme]}")

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        if self.socket_path:
            return f"unix://{self.socket_path}"
        return f"{self.scheme}://{self.authority}{self.prefix}"

    @property
    def is_local(self) -> bool:
        """Whether it can only be on this host."""
        return protocol.is_loopback(self.host)


class Proxy(NamedTuple):
    address: Address
    headers: dict[str, str]

    @staticmethod
    def to(service: Address) -> "Proxy | None":
        """The one that the environment names. None can reach this host's loopback."""
        if service.is_local:
            return None
        from urllib.request import getproxies, proxy_bypass  # slow to import

        proxies = getproxies()
        url = proxies.get(service.scheme) or proxies.get("all")
        if not url or proxy_bypass(service.endpoint) or proxy_bypass(service.host):
            return None
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme != "http":
                raise ValueError
            address = _on_network(parts.netloc.rpartition("@")[2])
        except ValueError:
            raise InvalidArgument(
                f"the proxy in {service.scheme.upper()}_PROXY or ALL_PROXY must be "
                f"http://host:port; to go without it, add {service.host} to NO_PROXY"
            ) from None
        if parts.username is None:
            return Proxy(address, {})
        secret = b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode())
        return Proxy(address, {"proxy-authorization": f"Basic {secret.decode()}"})


def _on_network(text: str) -> Address:
    parts = urlsplit(text if "://" in text else f"http://{text}")
    host = (parts.hostname or "").encode("idna").decode()
    if not host or " " in host or not text.isprintable() or parts.query or "@" in parts.netloc:
        raise ValueError
    default_port = _DEFAULT_PORTS[parts.scheme]
    port = default_port if parts.port is None else parts.port
    return Address(parts.scheme, host, port, quote(parts.path.rstrip("/"), "/%:@!$&'()*+,;="))
