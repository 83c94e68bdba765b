"""Whether the kernel's OOM killer had a part in a failure. Its counter does not say which process it ended."""

import time
from collections import deque

from safeserve.preflight import host

# vLLM logs an error within this long of losing a process. A kill that it outlives by more was of some other process.
_NOTICED_SECONDS = 6
_SAMPLE_SECONDS = 1


class OomKills:
    def __init__(self) -> None:
        self._at_launch = host.oom_kills()
        self._samples = deque([(time.monotonic(), self._at_launch)])

    def note_that_all_is_well(self) -> None:
        if (now := time.monotonic()) - self._samples[-1][0] < _SAMPLE_SECONDS:
            return
        self._samples.append((now, host.oom_kills()))
        while now - self._samples[1][0] > _NOTICED_SECONDS:
            self._samples.popleft()

    def any_since_launch(self) -> bool:
        return host.oom_kills() > self._at_launch

    def any_since_all_was_well(self) -> bool:
        return host.oom_kills() > self._samples[0][1]
