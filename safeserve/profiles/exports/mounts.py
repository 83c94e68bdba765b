"""What a container must mount to see the local files that a command names, wherever their links lead."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from safeserve.files import DESCRIPTOR_PATH

# The files of a hub snapshot are links to `../../blobs`. The name shows that, even on a machine that lacks the folder.
_SNAPSHOT = re.compile(r"(.*/models--[^/]+)/snapshots/[^/]+(/.*)?")
# A model's folder has far fewer. This keeps a folder of media, or a whole home, from being searched.
_MOST_ENTRIES, _MOST_MOUNTS = 10_000, 1000


def _entries(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        yield from (os.path.join(parent, name) for name in sorted([*files, *folders]))


def _link_targets(target: str, source: str) -> Iterator[tuple[str, str]]:
    """For each link in a mounted folder: where the container will look, and what it should find there."""
    for link in filter(os.path.islink, islice(_entries(source), _MOST_ENTRIES)):
        inside = os.path.join(target, os.path.relpath(os.path.dirname(link), source))
        points_to = os.readlink(link)
        wanted = os.path.normpath(os.path.join(inside, points_to))
        found = os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(link)), points_to))
        if os.path.exists(found):
            is_blob = os.path.basename(os.path.dirname(found)) == "blobs" == os.path.basename(os.path.dirname(wanted))
            yield (os.path.dirname(wanted), os.path.dirname(found)) if is_blob else (wanted, found)


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def mounts_for(paths: Iterable[str]) -> dict[str, str]:
    """Each path in the container, with the host's. The container has a root and descriptors of its own."""
    named = (os.path.normpath(path) for path in paths if not re.match(DESCRIPTOR_PATH, path))
    # Shortest first, so that a folder comes before what it holds.
    whole = sorted((snapshot[1] if (snapshot := _SNAPSHOT.fullmatch(path)) else path for path in named), key=len)
    pending, mounts = deque((path, path) for path in whole), dict[str, str]()
    while pending and len(mounts) < _MOST_MOUNTS:
        target, source = pending.popleft()
        if target != "/" and not any(_is_within(target, mounted) for mounted in mounts):
            mounts[target] = source
            pending += _link_targets(target, source)
    return mounts
