"""Namespaces in which loopback is the only network, and a real GPU's driver cannot be opened.

No setting keeps vLLM wholly off the network: torch.distributed listens on every interface, some models look up a host
for kernels, and a production config may name a tracing or event server. Run as a script, this file enters the
namespaces and then becomes the command that follows its name.
"""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

# From Linux's sched.h, mount.h, sockios.h and if.h.
_CLONE_NEWUSER, _CLONE_NEWNET, _CLONE_NEWNS, _MS_BIND = 0x10000000, 0x40000000, 0x20000, 0x1000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1
# A library that has its own way to the real driver still needs one of these: on Linux, and under WSL2.
_DRIVER_DEVICES = ("/dev/nvidiactl", "/dev/dxg")
PREFIX = (sys.executable, "-I", "-S", __file__)


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function} failed")


def leave_the_network() -> None:
    """For a process with one thread. The user namespace gives the right to make the other, so this needs no root."""
    user, group = os.getuid(), os.getgid()
    _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNET)
    for name, text in {"uid_map": f"{user} {user} 1", "setgroups": "deny", "gid_map": f"{group} {group} 1"}.items():
        Path("/proc/self", name).write_text(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _hide_the_driver() -> None:
    for device in filter(os.path.exists, _DRIVER_DEVICES):
        _call("unshare", _CLONE_NEWNS)
        _call("mount", os.fsencode(os.devnull), os.fsencode(device), None, ctypes.c_ulong(_MS_BIND), None)


def is_allowed() -> bool:
    """Some systems refuse only halfway, and there is no way back, so a child tries."""
    return subprocess.run(PREFIX, capture_output=True).returncode == 0


if __name__ == "__main__":
    leave_the_network()
    _hide_the_driver()
    if command := sys.argv[1:]:
        os.execv(command[0], command)
