"""HTTPS: the service's certificate."""

import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from tensorwell_core.errors import InvalidArgument
from tensorwell_service.logs import log


def server_context(cert: Path, key: Path | None) -> ssl.SSLContext:
    def refuse_password() -> NoReturn:  # or OpenSSL would prompt for one
        raise InvalidArgument(f"the TLS key in {key or cert} is encrypted; give it decrypted")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, refuse_password)
    except OSError as error:
        cause = error.strerror
        if isinstance(error, ssl.SSLError):
            cause = "--tls-cert and --tls-key take a certificate and its own key, both as PEM"
        raise InvalidArgument(
            f"cannot use {cert} with the key in {key or cert}: {cause}"
        ) from error
    return context


def certified_names(context: ssl.SSLContext, cert: Path) -> list[str]:
    """The hosts that the certificate is for. `ssl` parses one only in a handshake."""
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname = False
    trusting.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        trusting.load_verify_locations(cert)
        client, server = trusting.wrap_bio(down, up), context.wrap_bio(up, down, server_side=True)
        for side in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except ssl.SSLError as error:
        cause = getattr(error, "verify_message", error.reason)
        log.warning("clients will refuse the certificate in %s: %s", cert, cause)
        return []
    parsed: Any = client.getpeercert()
    entries = parsed.get("subjectAltName") or [pair for part in parsed["subject"] for pair in part]
    return [name for kind, name in entries if kind in ("DNS", "IP Address", "commonName")]
