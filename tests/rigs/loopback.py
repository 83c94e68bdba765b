"""Tests and benchmarks run vLLM and Ray where loopback is the only network, so that they can reach nothing."""

import socket

from safeserve.emulator import isolation


def is_the_only_network():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def enter():
    """Move this process, which must have one thread, and its future children there. Returns whether that is allowed."""
    if not is_the_only_network() and isolation.is_allowed():
        isolation.leave_the_network()
    return is_the_only_network()
