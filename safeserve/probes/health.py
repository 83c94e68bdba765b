"""Watching a server that is serving. The log alone never ends one, because requests can put text in it."""

import time
from datetime import datetime
from typing import NoReturn

from safeserve.probes.client import Client, Metrics
from safeserve.process.server import Abort, Server
from safeserve.report.events import PreemptionEvent, ResponsiveEvent, UnresponsiveEvent, now
from safeserve.report.style import Tone

POLL_SECONDS = 10
# Each poll adds to vLLM's access log, so the wait doubles up to this while all is calm, or to less for alerts.
_LONGEST_POLL_SECONDS, _LONGEST_MONITORED_POLL_SECONDS = 600, 60
# Counters move only when a prompt has been read to its end, which for the longest ones takes minutes.
_SILENT_SECONDS = 300
# An error is forgotten once the server has stayed healthy for this long after it.
_SURVIVED_SECONDS = 10
_HUNG_SECONDS = 30
_SUSTAINED_POLLS = 3


class HealthWatch:
    """Ends a server only on two signs together: its engine or a worker declared a failure, and it no longer works.

    A server that is paused, asleep, slow, scaling or shedding load shows only the second. So does one that
    hangs in silence, which is reported and left to whoever runs it.
    """

    def __init__(self, server: Server, *, is_monitored: bool) -> None:
        self._longest_wait_seconds = _LONGEST_MONITORED_POLL_SECONDS if is_monitored else _LONGEST_POLL_SECONDS
        self._tokens: float | None = None
        self._still_since: datetime | None = None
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
            moment = time.monotonic()
            if reader.errors_seen != errors_seen:
                errors_seen, error_at = reader.errors_seen, moment
            survived = moment - error_at > _SURVIVED_SECONDS
            if reader.declaration and has_http:
                self._require_working(thoroughly=survived)
            # Without HTTP there is no second opinion, so a declared failure is kept for when the server exits.
            if reader.has_failures and survived and (has_http or not reader.declaration):
                server.transcript.forgive(errors_seen)
            if has_http and self._poll_is_due(moment - polled_at):
                polled_at = moment
                self._poll()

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

    def _vllms_verdict(self) -> bool | None:
        has_check = self._server.launch.has_generation_check
        return Client(self._server).generation_is_stuck(_HUNG_SECONDS) if has_check else None

    def _is_hung(self) -> bool:
        """When one rank dies the others wait for it, while /health still says 200."""
        client = Client(self._server)
        before = client.metrics().tokens  # There are none under --disable-log-stats.
        if before is None and (verdict := self._vllms_verdict()) is not None:
            return verdict
        _, reply = client.smoke(_HUNG_SECONDS)
        return isinstance(reply.error, TimeoutError) and client.metrics().tokens == before

    def _poll(self) -> None:
        metrics = Client(self._server).metrics()
        is_preempting, is_suspect = self._watch_preemption(metrics), self._watch_progress(metrics)
        longer = min(2 * self._calm_wait_seconds, self._longest_wait_seconds)
        self._calm_wait_seconds = POLL_SECONDS if is_preempting or is_suspect else longer

    def _watch_progress(self, metrics: Metrics) -> bool:
        """Reports an engine that hangs without a word. Returns whether the next poll should come soon."""
        console, asked_at = self._server.console, now()
        tokens = self._tokens if metrics.timed_out else metrics.tokens
        has_moved, self._tokens = tokens != self._tokens, tokens
        stands_still = metrics.timed_out or (not has_moved and metrics.values.get("num_requests_running", 0) > 0)
        self._still_since = (self._still_since or asked_at) if stands_still else None
        # Tokens that come show more than a check does, and cost no line in the log.
        is_stuck = False if has_moved and tokens else self._vllms_verdict()
        if is_stuck is None:
            is_long = self._still_since and (asked_at - self._still_since).total_seconds() >= _SILENT_SECONDS
            is_stuck = stands_still and bool(is_long or console.state.is_unresponsive)
            is_stuck = is_stuck and not Client(self._server).is_paused()
        if self._server.closing.is_set():
            return False
        if is_stuck and not console.state.is_unresponsive:
            text = "warning: the engine no longer generates, though it has reported no failure. It is left running"
            console.tell(UnresponsiveEvent(text=text, time=self._still_since or asked_at), Tone.WARNING)
        elif console.state.is_unresponsive and not is_stuck:
            console.tell(ResponsiveEvent(text="the engine generates again"), Tone.GOOD)
        return is_stuck or stands_still

    def _watch_preemption(self, metrics: Metrics) -> bool:
        """Returns whether the next poll should come soon."""
        server = self._server
        self._logged_preemptions = server.transcript.reader.preemptions
        if self._has_reported_preemption:
            return False
        total = max(metrics.values.get("num_preemptions_total", 0), self._logged_preemptions)
        self._preempting_polls = self._preempting_polls + 1 if total > self._preemptions else 0
        self._preemptions = total
        if self._preempting_polls >= _SUSTAINED_POLLS:
            self._has_reported_preemption = True
            server.console.tell(PreemptionEvent(preemptions=int(total)))
            server.console.warn(
                f"the KV cache stays full: {total:,.0f} preemptions so far, each of which recomputes a request. "
                "Lower --max-num-seqs, or enlarge the cache with more GPUs, a quantized model or --kv-cache-dtype fp8"
            )
        return bool(self._preempting_polls)
