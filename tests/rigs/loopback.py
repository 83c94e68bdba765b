"""A network namespace that has only loopback.

No setting keeps vLLM and Ray wholly off the network: torch.distributed listens on every interface, some models look up
a host for kernels, and Ray asks cloud metadata services. In the namespace there is nothing for them to reach.
"""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

# From Linux's sched.h, sockios.h and if.h.
CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


def is_the_only_network():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def _unshare():
    """The user namespace gives the right to make the network namespace, so this needs no root."""
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUSER | CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "could not make a network namespace")
    for name, text in {"uid_map": f"{user} {user} 1", "setgroups": "deny", "gid_map": f"{group} {group} 1"}.items():
        Path("/proc/self", name).write_text(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def enter():
    """Move this process, which must have one thread, and its future children there. Returns whether that is allowed."""
    # Some systems refuse only halfway, and there is no way back, so a child tries first.
    if not is_the_only_network() and subprocess.run([sys.executable, __file__], capture_output=True).returncode == 0:
        _unshare()
    return is_the_only_network()


if __name__ == "__main__":
    _unshare()
