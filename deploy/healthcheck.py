"""The image's health check: does the service that the TENSORWELL_* variables describe answer?

It runs every few seconds, so it imports nothing but the standard library.
"""

import os
import socket
import ssl
import sys
from http.client import HTTPConnection, HTTPException

SECONDS = 4
LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def setting(name: str) -> str:
    return os.environ.get(f"TENSORWELL_{name}", "").strip()


def connect() -> socket.socket:
    if setting("UDS"):
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(SECONDS)
        connection.connect(setting("UDS").removeprefix("unix://"))
    else:
        host = setting("HOST").strip("[]")
        address = LOOPBACK.get(host, host), int(setting("PORT") or 8470)
        connection = socket.create_connection(address, SECONDS)
    if not setting("TLS_CERT"):
        return connection
    # The certificate names the service as its clients see it, and nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context.wrap_socket(connection)


def main() -> None:
    http = HTTPConnection("localhost")
    try:
        http.sock = connect()
        http.request("GET", "/healthz")
        status = http.getresponse().status
    except (OSError, HTTPException) as error:
        sys.exit(f"the service does not answer: {error}")
    if status != 200:
        sys.exit(f"the service answers with status {status}")


if __name__ == "__main__":
    main()
