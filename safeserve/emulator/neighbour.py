"""Another program on an emulated GPU. It is a real process, so NVML names it and its end frees its memory."""

import subprocess
import sys
from collections.abc import Mapping

from safeserve.emulator import EmulatorError
from safeserve.units import size

# The emulator is preloaded into it. For each number of bytes on its input it says whether it now holds them, and how
# much of the GPU is free.
_PROGRAM = """
import ctypes, sys
card, is_desktop = map(int, sys.argv[1:])
emulator = ctypes.CDLL(None)
emulator.emulator_hold.restype, emulator.emulator_free_bytes.restype = ctypes.c_bool, ctypes.c_size_t
for line in sys.stdin:
    fits = emulator.emulator_hold(card, ctypes.c_size_t(int(line)), is_desktop)
    print(int(fits), emulator.emulator_free_bytes(card), flush=True)
"""


class Neighbour:
    def __init__(self, environ: Mapping[str, str], card: int, desktop: bool) -> None:
        argv = [sys.executable, "-I", "-c", _PROGRAM, str(card), str(int(desktop))]
        self._process = subprocess.Popen(argv, env=environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.pid, self.held_bytes = self._process.pid, 0

    def hold(self, wanted_bytes: int) -> int:
        """Grow or shrink to this size. Returns how much of the GPU is then free."""
        assert self._process.stdin and self._process.stdout
        print(wanted_bytes, file=self._process.stdin, flush=True)
        fits, free_bytes = map(int, self._process.stdout.readline().split())
        if not fits:
            room = size(self.held_bytes + free_bytes)
            raise EmulatorError(f"a neighbour cannot hold {size(wanted_bytes)}, since the GPU has room for {room}")
        self.held_bytes = wanted_bytes
        return free_bytes

    def leave_free(self, free_bytes: int) -> None:
        """Grow until no more than this is free."""
        self.hold(self.held_bytes + max(0, self.hold(self.held_bytes) - free_bytes))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout):
            if stream:
                stream.close()
