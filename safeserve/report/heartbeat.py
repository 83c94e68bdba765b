"""Doing something again and again, whatever the main thread is waiting for."""

import threading
from collections.abc import Callable


class Heartbeat:
    def __init__(self, seconds: float, action: Callable[[], None]) -> None:
        self._stopped = threading.Event()
        threading.Thread(target=self._repeat, args=(seconds, action), daemon=True).start()

    def _repeat(self, seconds: float, action: Callable[[], None]) -> None:
        while not self._stopped.wait(seconds):
            action()

    def stop(self) -> None:
        self._stopped.set()
