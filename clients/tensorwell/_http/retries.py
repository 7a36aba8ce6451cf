"""Whether a failed attempt is followed by another, and after what pause."""

import ssl
import time

from tensorwell._http.sockets import SilenceError, TransportError, UnreachableError
from tensorwell_core.errors import Timeout, Unavailable

# Long enough for a service to drain and restart.
RETRY_SECONDS = 30.0
OUTAGES = 3
# An attempt that lasted this long was being served, so its failure begins another outage.
_SERVED_SECONDS = 1.0


class Retries:
    count = 0
    _deadline: float | None = None
    _was_away = False
    _attempted_at = 0.0

    def __init__(self, url: str, seconds: float, outages: float = OUTAGES) -> None:
        """It rides out that many `outages`, of `seconds` each."""
        self._url = url
        self._seconds = seconds
        self._outages = outages

    def pause_after(self, error: TransportError) -> float:
        if isinstance(error, SilenceError):
            raise Timeout(f"the service at {self._url} did not answer in time") from error
        if refusal := _tls_refusal(error):
            raise Unavailable(f"cannot speak TLS with {self._url}: {refusal}") from error
        now = time.monotonic()
        connected = not isinstance(error, UnreachableError)
        was_back = connected and (self._was_away or now - self._attempted_at > _SERVED_SECONDS)
        if self._deadline is None or was_back:
            self._deadline, self._outages = now + self._seconds, self._outages - 1
        if now >= self._deadline or self._outages < 0:
            failure = "lost the connection to" if connected else "cannot reach"
            raise Unavailable(f"{failure} the service at {self._url}: {error}") from error
        self._attempted_at, self._was_away = now, not connected
        self.count += 1
        return 0.0 if self.count == 1 else min(0.01 * 2 ** min(self.count, 8), 0.25)


def _tls_refusal(error: BaseException | None) -> str | None:
    """Why a handshake failed, if another would fail in the same way."""
    while error is not None:
        if isinstance(error, ssl.SSLCertVerificationError):
            return (
                f"its certificate is not trusted ({error.verify_message}); ca= or TENSORWELL_CA "
                "names the authority to trust"
            )
        if isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER":
            return "it speaks plain HTTP, so its URL starts with http://"
        error = error.__cause__
    return None
