"""Watching a server that is serving. The log alone never ends one, because requests can put text in it."""

import time
from typing import NoReturn

from safeserve.probes.client import Client
from safeserve.process.server import Abort, Server

POLL_SECONDS = 10
# An error is forgotten once the server has stayed healthy for this long after it.
_SURVIVED_SECONDS = 10
_HUNG_SECONDS = 30
_SUSTAINED_POLLS = 3


class HealthWatch:
    def __init__(self, server: Server, may_be_unavailable: bool) -> None:
        self._server = server
        self._may_be_unavailable = may_be_unavailable  # Elastic deployments answer 503 while they scale.
        self._preemptions = 0.0
        self._preempting_polls = 0
        self._has_reported_preemption = False

    def __call__(self, server: Server) -> NoReturn:
        reader = server.transcript.reader
        errors_seen, error_at, polled_at, unavailable = reader.errors_seen, 0.0, time.monotonic(), 0
        while True:
            server.pause(1)
            now = time.monotonic()
            if reader.errors_seen != errors_seen:
                errors_seen, error_at = reader.errors_seen, now
            due = now - polled_at >= POLL_SECONDS
            if not (due or unavailable or reader.has_failures):
                continue
            if server.address.protocol != "http":
                # There is no second opinion to be had, so only a plain error is forgotten, and only an exit counts.
                if not reader.declaration and now - error_at > _SURVIVED_SECONDS:
                    server.transcript.forgive(errors_seen)
                continue
            if not (due or unavailable or reader.declaration or now - error_at < 3):
                continue
            status = Client(server).request("/health").status
            unavailable = unavailable + 1 if status == 503 else 0
            if unavailable >= (2 if reader.has_failures else 5) and (
                reader.has_failures or not self._may_be_unavailable
            ):
                raise Abort("the engine died, and /health answers 503")
            if status == 200 and reader.has_failures and now - error_at > _SURVIVED_SECONDS:
                if reader.declaration and self._is_hung():
                    raise Abort("a worker failed, and the engine no longer answers")
                server.transcript.forgive(errors_seen)
            if due:
                polled_at = now
                self._watch_preemption()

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
        total = max(
            Client(server).metrics().values.get("num_preemptions_total", 0), server.transcript.reader.preemptions
        )
        self._preempting_polls = self._preempting_polls + 1 if total > self._preemptions else 0
        self._preemptions = total
        if self._preempting_polls >= _SUSTAINED_POLLS:
            self._has_reported_preemption = True
            server.console.event("preemption", preemptions=int(total))
            server.console.warn(
                f"the KV cache stays full: {total:,.0f} preemptions so far, each of which recomputes a request. "
                "Lower --max-num-seqs, or enlarge the cache with more GPUs, a quantized model or --kv-cache-dtype fp8"
            )
