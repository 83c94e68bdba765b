"""A real pseudo-terminal, and the screen that a person would see on it."""

import fcntl
import os
import pty
import select
import struct
import termios

import pyte

from .harness import wait_for

_ROWS = 2000  # so that nothing scrolls away


class Terminal:
    def __init__(self, columns=80):
        self._reader, self.device = pty.openpty()
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("HHHH", _ROWS, columns, 0, 0))
        self.screen, self.raw = pyte.Screen(columns, _ROWS), b""
        self._stream = pyte.ByteStream(self.screen)

    @property
    def streams(self):
        """For `Popen`."""
        return {"stdout": self.device, "stderr": self.device}

    def read(self):
        while select.select([self._reader], [], [], 0)[0]:
            data = os.read(self._reader, 65536)
            self.raw += data
            self._stream.feed(data)

    def type(self, keys):
        os.write(self._reader, keys.encode())
        return self

    def cells(self, row):
        return [self.screen.buffer[row][column] for column in range(self.screen.columns)]

    @property
    def rows(self):
        """Down to the cursor's."""
        self.read()
        return ["".join(cell.data for cell in self.cells(row)).rstrip() for row in range(self.screen.cursor.y + 1)]

    def until(self, text, seconds=40):
        wait_for(lambda: self.read() or text.encode() in self.raw, seconds, lambda: "\n".join([text, *self.rows[-40:]]))
        return self

    def close(self):
        os.close(self._reader)
        os.close(self.device)
