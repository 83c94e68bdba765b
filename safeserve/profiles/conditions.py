"""Why settings were cut, where the reason may pass. A saved cut is used only for as long as its conditions hold."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from safeserve.budget.setup import Card
from safeserve.remedies.neighbours import NEIGHBOUR_BYTES
from safeserve.units import GIB, size

# One odd request can cause an OOM while serving, so what was cut for it is tried again after this long.
INCIDENT_CUTS_LAST = timedelta(days=7)
# An idle host's own use comes and goes by less than this.
_HOST_NOISE_BYTES = 2 * GIB


@dataclass(frozen=True)
class Surroundings:
    """The machine before a launch."""

    card: Card | None
    host_used_bytes: int
    host_limit_bytes: int  # its RAM, or the container's limit
    time: datetime


@dataclass(frozen=True)
class Conditions:
    """Zero means that it played no part. With none, the cuts are for the GPU, the release and the command."""

    neighbour_bytes: int = 0  # what other processes held of the GPU
    host_used_bytes: int = 0  # what other programs used of the host's RAM
    host_limit_bytes: int = 0  # the RAM, or the container's limit, that ran out
    incident: datetime | None = None  # when memory first ran out while serving

    def built_on(self, earlier: "Conditions") -> "Conditions":
        """For further cuts on top of saved ones, which they must not renew."""
        return Conditions(
            neighbour_bytes=max(self.neighbour_bytes, earlier.neighbour_bytes),
            host_used_bytes=max(self.host_used_bytes, earlier.host_used_bytes),
            host_limit_bytes=earlier.host_limit_bytes or self.host_limit_bytes,
            incident=earlier.incident or self.incident,
        )

    def lapsed(self, now: Surroundings) -> Iterator[str]:
        """Each condition that no longer holds, in words."""
        held = self.neighbour_bytes
        if held and not (now.card and now.card.neighbour_bytes > held - NEIGHBOUR_BYTES):
            outcome = "without NVML only a launch can tell if they still do"
            if now.card:
                left = now.card.neighbour_bytes
                outcome = f"now they hold {size(left)}" if left > NEIGHBOUR_BYTES else "that memory is free now"
            yield f"it was shrunk because other processes held {size(held)}, and {outcome}"
        if now.host_used_bytes < self.host_used_bytes - _HOST_NOISE_BYTES:
            yield (
                f"it was shrunk while other programs used {size(self.host_used_bytes)} of the host's RAM, "
                f"and now they use {size(now.host_used_bytes)}"
            )
        if 0 < self.host_limit_bytes < now.host_limit_bytes:
            yield f"it was made for {size(self.host_limit_bytes)} of host RAM, and has {size(now.host_limit_bytes)} now"
        if self.incident and abs(now.time - self.incident) > INCIDENT_CUTS_LAST:
            yield "the OOM while serving that it was made for is over a week old"

    def in_words(self) -> Iterator[str]:
        again = "your own settings are tried again"
        if self.neighbour_bytes:
            yield f"{again} once other processes hold clearly less than {size(self.neighbour_bytes)} of the GPU"
        if self.host_used_bytes:
            yield f"{again} once other programs use clearly less than {size(self.host_used_bytes)} of RAM"
        if self.host_limit_bytes:
            yield f"{again} once vLLM may have more than {size(self.host_limit_bytes)} of host RAM"
        if self.incident:
            yield f"{again} after {self.incident + INCIDENT_CUTS_LAST:%Y-%m-%d}"
