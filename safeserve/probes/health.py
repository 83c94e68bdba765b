"""Watching a server that is serving. The log alone never ends one, because requests can put text in it."""

import time
from typing import NoReturn

from safeserve.probes.client import Client
from safeserve.process.server import Abort, Server

POLL_SECONDS = 10
# Each poll is a line in vLLM's access log, so the wait doubles up to this while nothing is preempted.
_LONGEST_POLL_SECONDS = 600
# An error is forgotten once the server has stayed healthy for this long after it.
_SURVIVED_SECONDS = 10
_HUNG_SECONDS = 30
_SUSTAINED_POLLS = 3


class HealthWatch:
    """Ends a server only on two signs together: its engine or a worker declared a failure, and it no longer works.

    A server that is paused, asleep, slow, scaling or shedding load shows only the second.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._preemptions = 0.0
        self._logged_preemptions = 0
        self._calm_wait_seconds: float = POLL_SECONDS
        self._preempting_polls = 0
        self._has_reported_preemption = False

    def __call__(self, server: Server) -> NoReturn:
        reader, has_http = server.transcript.reader, server.address.protocol == "http"
        errors_seen, error_at, polled_at = 0, time.monotonic(), time.monotonic()
        while True:
            server.pause(1)
            now = time.monotonic()
            if reader.errors_seen != errors_seen:
                errors_seen, error_at = reader.errors_seen, now
            survived = now - error_at > _SURVIVED_SECONDS
            if reader.declaration and has_http:
                self._require_working(thoroughly=survived)
            # Without HTTP there is no second opinion, so a declared failure is kept for when the server exits.
            if reader.has_failures and survived and (has_http or not reader.declaration):
                server.transcript.forgive(errors_seen)
            if has_http and self._poll_is_due(now - polled_at):
                polled_at = now
                self._watch_preemption()

    def _poll_is_due(self, waited_seconds: float) -> bool:
        log_shows_more = self._server.transcript.reader.preemptions > self._logged_preemptions
        return waited_seconds >= (POLL_SECONDS if log_shows_more else self._calm_wait_seconds)

    def _require_working(self, thoroughly: bool) -> None:
        client = Client(self._server)
        health = client.request("/health")
        if health.status >= 500 or isinstance(health.error, ConnectionRefusedError):
            self._server.pause(1)  # vLLM usually exits by itself by then, with a fuller log.
            raise Abort(f"the engine died, and /health gives {health}")
        if thoroughly and not client.is_paused() and self._is_hung() and not client.is_paused():
            raise Abort("a worker failed, and the engine no longer answers")

    def _is_hung(self) -> bool:
        """When one rank dies the others wait for it, while /health still says 200."""
        client = Client(self._server)
        before = client.metrics().tokens
        _, reply = client.smoke(_HUNG_SECONDS)
        return isinstance(reply.error, TimeoutError) and before is not None and client.metrics().tokens == before

    def _watch_preemption(self) -> None:
        if self._has_reported_preemption:
            return
        server = self._server
        self._logged_preemptions = server.transcript.reader.preemptions
        total = max(Client(server).metrics().values.get("num_preemptions_total", 0), self._logged_preemptions)
        self._preempting_polls = self._preempting_polls + 1 if total > self._preemptions else 0
        self._preemptions = total
        longer = min(2 * self._calm_wait_seconds, _LONGEST_POLL_SECONDS)
        self._calm_wait_seconds = POLL_SECONDS if self._preempting_polls else longer
        if self._preempting_polls >= _SUSTAINED_POLLS:
            self._has_reported_preemption = True
            server.console.event("preemption", preemptions=int(total))
            server.console.warn(
                f"the KV cache stays full: {total:,.0f} preemptions so far, each of which recomputes a request. "
                "Lower --max-num-seqs, or enlarge the cache with more GPUs, a quantized model or --kv-cache-dtype fp8"
            )
