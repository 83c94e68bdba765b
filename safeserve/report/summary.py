"""The summary that ends a start: where the server is, what was given up, and a request to try."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from safeserve.engine import shell
from safeserve.engine.fixed_flags import Address
from safeserve.engine.secrets import API_KEY_VARIABLE
from safeserve.remedies.types import Change

_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}  # for a server that listens everywhere
_LABEL_WIDTH = 10


@dataclass(frozen=True)
class Endpoint:
    """An HTTP server, and what a client on this machine needs to reach it."""

    address: Address
    model: str | None = None
    request_path: str | None = None  # the one that answered the test request
    needs_key: bool = False
    needs_certificate: bool = False
    behind_proxy: bool = False  # the environment names a proxy, which curl would use even for loopback

    @property
    def host(self) -> str:
        return _LOOPBACK.get(self.address.host, self.address.host)

    @property
    def url(self) -> str:
        address, host = self.address, f"[{self.host}]" if ":" in self.host else self.host
        place = "localhost" if address.unix_socket else f"{host}:{address.port}"
        return f"{'https' if address.certificate else 'http'}://{place}"

    @property
    def curl(self) -> str:
        """A request of the kind that the server has answered. Without one, listing the models works for any server."""
        address, words = self.address, ["curl", self.url + (self.request_path or "/v1/models")]
        if address.unix_socket:
            words += ["--unix-socket", address.unix_socket]
        if self.behind_proxy:
            words += ["--noproxy", "*"]
        if address.certificate:  # It is for the server's public name, not for this address.
            words += ["--insecure"]
            words += ["--cert", address.certificate, "--key", address.key or ""] if self.needs_certificate else []
        if self.request_path:
            body = {"model": self.model} if self.model else {}
            body["prompt" if self.request_path == "/v1/completions" else "input"] = "Hello"
            words += ["-H", "Content-Type: application/json", "-d", json.dumps(body)]
        # The key is never shown: the shell fills it in, or stops if the variable is not set.
        key = f' --oauth2-bearer "${{{API_KEY_VARIABLE}:?}}"' if self.needs_key else ""
        return shell.join(words) + key


def summary(endpoint: Endpoint | None, changes: Sequence[Change], log: Path | None) -> Iterator[str]:
    rows: dict[str, list[str]] = {}
    if endpoint:
        socket = endpoint.address.unix_socket
        rows["URL"] = [f"{endpoint.url}/v1" + (f" on the socket {socket}" if socket else "")]
        rows["model"] = [endpoint.model] if endpoint.model else []
    rows["given up"] = [f"{change.flag} {change.old} -> {change.new}" for change in changes] or ["nothing"]
    rows["log"] = [str(log)] if log else []
    rows["try it"] = [endpoint.curl] if endpoint else []
    for label, values in rows.items():
        for at, value in enumerate(values):
            yield f"  {'' if at else label:<{_LABEL_WIDTH}}{value}"
