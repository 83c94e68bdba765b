"""`--safe-metrics`: Prometheus metrics of safeserve's own, which stay up while vLLM is down."""

import threading
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from safeserve.diagnosis.stages import Stage
from safeserve.files import reason, require_own_file
from safeserve.locks import is_held, write_and_hold
from safeserve.report.events import Event, now
from safeserve.report.listening import Heartbeat, Listener
from safeserve.report.state import ServerState

# Each is there from the start, at zero: `increase()` would miss a counter that first appears at one.
_STAGES = (*(stage.value for stage in Stage if stage is not Stage.NONE), "stall")
# Prometheus' usual interval. The downtime grows between events, and the file's age shows that safeserve is alive.
_REWRITE_SECONDS = 15
_IDLE_CLIENT_SECONDS = 30  # Each connection holds a thread.
_FIRST_WORDS = "# HELP safeserve_"


class _Collector:
    def __init__(self, state: ServerState) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        state = self._state
        is_up = state.state == "serving" and not state.is_unresponsive
        yield GaugeMetricFamily("safeserve_up", "1 while vLLM is serving", is_up)
        yield GaugeMetricFamily("safeserve_unresponsive", "1 while vLLM's engine hangs", state.is_unresponsive)
        yield GaugeMetricFamily("safeserve_stopped", "1 once safeserve has been asked to stop", state.was_stopped)
        yield GaugeMetricFamily("safeserve_degraded", "1 if the last ready server was degraded", state.is_degraded)
        yield CounterMetricFamily("safeserve_launches", "Times that vLLM was launched", state.launches)
        yield CounterMetricFamily("safeserve_restarts", "Restarts after a failure while serving", state.restarts)
        failures = CounterMetricFamily("safeserve_failures", "Launches that failed", labels=["stage"])
        for stage in _STAGES:
            failures.add_metric([stage], state.failures[stage])
        yield failures
        downtime = "Time from failures while serving until vLLM served again"
        yield CounterMetricFamily("safeserve_downtime_seconds", downtime, state.downtime_seconds(now()))
        settings = GaugeMetricFamily("safeserve_setting", "Settings that are numbers", labels=["name", "kind"])
        kinds = {"requested": state.ready.requested, "served": state.ready.served} if state.ready else {}
        for kind, values in kinds.items():
            for name, value in values.items():
                if isinstance(value, int | float):
                    settings.add_metric([name, kind], value)
        yield settings


def _registry(state: ServerState) -> CollectorRegistry:
    registry = CollectorRegistry()
    collector: Any = _Collector(state)  # The library's name for this type differs between its releases.
    registry.register(collector)
    return registry


def serve_metrics(host: str, port: int, state: ServerState) -> None:
    """Until safeserve exits. Raises OSError."""
    server: Any = start_http_server(port, host or "0.0.0.0", _registry(state))[0]
    server.RequestHandlerClass.timeout = _IDLE_CLIENT_SECONDS
    server.handle_error = lambda *_: None  # A client that hangs up would put a traceback in vLLM's log.


class MetricsFile(Listener):
    """For node_exporter's textfile collector."""

    def __init__(self, path: Path, state: ServerState, warn: Callable[[str], None]) -> None:
        """Raises OSError or ValueError."""
        require_own_file(path, _FIRST_WORDS)
        if is_held(path):
            raise ValueError("another safeserve is running, and writes its own metrics there")
        self._path, self._registry, self._warn = path.resolve(), _registry(state), warn
        self._lock, self._has_warned = threading.Lock(), False
        self._held: FileIO | None = None
        self._write()
        self._heartbeat = Heartbeat(_REWRITE_SECONDS, self._refresh)

    def _write(self) -> None:
        with self._lock:  # Or an older state could be written last.
            earlier, self._held = self._held, write_and_hold(self._path, generate_latest(self._registry).decode())
            if earlier:
                earlier.close()

    def _refresh(self) -> None:
        try:
            self._write()
        except OSError as error:  # A full disk may clear, so the next one is tried all the same.
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"cannot write the metrics to {self._path}: {reason(error)}")

    def hear(self, event: Event) -> None:
        if event.event:
            self._refresh()

    def close(self) -> None:
        self._heartbeat.stop()
