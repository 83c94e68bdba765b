"""The latencies of one load, and which number of users to time next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import quantiles

from safeserve.budget.policy import Policy

# Without a stated workload: about what `vllm bench serve` sends by default.
_USUAL_LENGTH = 1024
_ANSWER_SHARE = 8  # An answer is this part of a request, unless --safe-output-len says otherwise.
# The most users within the goals count as found once a load that is this much larger has missed them.
_PRECISION = 1.05
_MOST_GROWTH = 4  # from one load to the next
# A latency may stay near its goal over many loads. After this many guesses on one side of it, the range is halved.
_POOR_GUESSES = 2


@dataclass(frozen=True)
class Lengths:
    prompt: int
    output: int

    @classmethod
    def of(cls, policy: Policy, context: int) -> "Lengths":
        """--safe-concurrency alone counts requests of the whole context, here as in the KV cache."""
        usual = context if policy.concurrency else _USUAL_LENGTH + (policy.output_len or 0)
        total = max(3, min(context, policy.typical_len or usual))
        # The time for a later token takes two of them.
        output = min(total - 1, max(2, policy.output_len or total // _ANSWER_SHARE))
        return cls(total - output, output)

    @property
    def total(self) -> int:
        return self.prompt + self.output

    def __str__(self) -> str:
        return f"{self.prompt:,} tokens in and {self.output:,} out"


def percentile(values: Sequence[float], rank: int) -> float:
    """Interpolated, as in `vllm bench serve`. Infinite if there are none."""
    if len(values) < 2:
        return max(values, default=math.inf)
    return quantiles(values, n=100, method="inclusive")[rank - 1]


@dataclass(frozen=True)
class Timing:
    """Of users who all begin at once, and who each send their next request when the last is answered."""

    users: int
    ttft_ms: Sequence[float]  # of each request that was answered, in the order in which they were sent
    tpot_ms: Sequence[float]  # the mean over its later tokens
    output_tokens_per_second: float
    step_ms: float = 0  # the usual gap between tokens in the quickest request: a step with little in it
    failed: int = 0
    failure: str = ""  # what became of the first that failed
    preemptions: int = 0

    @property
    def requests(self) -> int:
        return len(self.ttft_ms) + self.failed

    def ttft_strain(self, policy: Policy) -> float:
        """The 99th percentile as a share of its goal, so 1 just meets it. Zero without a goal."""
        return percentile(self.ttft_ms, 99) / policy.ttft_ms if policy.ttft_ms else 0

    def tpot_strain(self, policy: Policy) -> float:
        return percentile(self.tpot_ms, 99) / policy.tpot_ms if policy.tpot_ms else 0

    def strain(self, policy: Policy) -> float:
        return math.inf if self.failed else max(self.ttft_strain(policy), self.tpot_strain(policy))

    def meets(self, policy: Policy) -> bool:
        return self.strain(policy) <= 1


@dataclass(frozen=True)
class Curve:
    """The loads that one launch has been timed with."""

    policy: Policy
    lengths: Lengths
    held: int  # the requests that its KV cache holds
    seqs: int  # and that may run at once
    timings: tuple[Timing, ...] = ()

    def at(self, users: int) -> Timing | None:
        return next((one for one in self.timings if one.users == users), None)

    @property
    def missed(self) -> list[Timing]:
        """The smallest load first. One that was only slow is noise if a larger one was not: its p99 is one request."""
        most = max((one.users for one in self.timings if one.meets(self.policy)), default=0)
        return sorted((one for one in self.timings if one.failed or one.users > most), key=lambda one: one.users)

    @property
    def largest_met(self) -> Timing | None:
        least_missed = min((one.users for one in self.missed), default=math.inf)
        met = (one for one in self.timings if one.users < least_missed and one.meets(self.policy))
        return max(met, key=lambda one: one.users, default=None)

    @property
    def users_within_goals(self) -> int:
        return self.largest_met.users if self.largest_met else 0

    def next_users(self, most: int) -> int | None:
        """The load that tells most about where the goals end, up to `most`. None once that is known."""
        met, missed = self.largest_met, self.missed
        low, high = self.users_within_goals, missed[0].users if missed else most + 1
        if high <= max(low + 1, low * _PRECISION):
            return None
        if low < self.seqs < high - 1 and missed:  # Any further user waits for a whole request, so the curve jumps.
            return self.seqs
        if low == self.seqs and missed:
            return max(low + 1, int(low * _PRECISION))
        guess = self._crossing(([met] if met else []) + missed) or (low + high) / 2
        last = [one.meets(self.policy) for one in self.timings[1:][-_POOR_GUESSES:]]
        if _POOR_GUESSES in (last.count(True), last.count(False)):
            guess = math.sqrt(max(1, low) * high)
        fewest = max(low + 1, int(low * _PRECISION))
        largest = max(fewest, int(high / _PRECISION)) if missed else min(most, low * _MOST_GROWTH)
        return min(max(int(guess), fewest), largest)

    def _crossing(self, timings: Sequence[Timing]) -> float | None:
        """Each latency grows about in line with the users. This is where the first of them reaches its goal."""
        crossings = []
        for strain in (Timing.ttft_strain, Timing.tpot_strain):
            points = [(one.users, strain(one, self.policy)) for one in timings[:2] if not one.failed]
            (few, less), (many, more) = ([(0, 0.0), (0, 0.0), *points])[-2:]
            if more > less:
                crossings.append(max(1, few + (many - few) * (1 - less) / (more - less)))
            elif less > 1:  # Noise has hidden the slope between two loads that missed.
                crossings.append(max(1, few / less))
        return min(crossings, default=None)
