"""A profile as a script, a unit, a manifest or arguments. Text stays text, and a secret is only ever referred to."""

from collections.abc import Callable

from safeserve.profiles.exports import containers, kubernetes, offline, on_host
from safeserve.profiles.exports.service import Service

FORMATS: dict[str, Callable[[Service], str]] = {
    "shell": on_host.shell,
    "docker": containers.docker,
    "compose": containers.compose,
    "kubernetes": kubernetes.manifest,
    "systemd": on_host.systemd,
    "kwargs": offline.kwargs,
}
