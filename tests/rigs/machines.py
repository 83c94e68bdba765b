"""safeserve as a process on a host whose RAM, container limit and OOM kills a test decides."""

import json
import sys

from .harness import ROOT
from .nvml import StubGpu
from .standin.shared_card import SharedCard

GIB = 2**30
SPARK_GIB = 120
_PRELUDE = """import json, sys, psutil
sys.path.insert(0, {root!r})
from tests.rigs.standin.shared_card import SharedCard
from safeserve.cli.main import main
from safeserve.preflight import host
from safeserve.probes import health
from safeserve.process import server
from safeserve.run import serving
def now(name):
    return json.loads(open({state!r}).read())[name]
real, card = psutil.virtual_memory(), SharedCard({ledger!r})
def virtual_memory():
    used = now("host_used_gib") * 2**30 + (card.held_by_others() if now("is_unified") else 0)
    return real._replace(total={total}, available={total} - used)
psutil.virtual_memory = virtual_memory
host.memory_limit_bytes = lambda: now("limit_gib") << 30
host.oom_kills = lambda: now("oom_kills")
host.memory_use = lambda: now("held_gib") and host.MemoryUse(now("held_gib") << 30, now("limit_gib") << 30)
health.POLL_SECONDS = health._SURVIVED_SECONDS = health._HUNG_SECONDS = health._SILENT_SECONDS = 0.9
server._NOTICED_SECONDS, server._SAMPLE_SECONDS, serving._TICK_SECONDS = 0.6, 0.1, 0.1
sys.exit(main())"""


class Host:
    """It has one GPU, whose memory the servers really share. safeserve's long waits are cut to a second or less."""

    def __init__(self, rig, gib=24, version="0.35.0", is_unified=False):
        self.rig, self._state = rig, rig.folder / "host.json"
        self._now = {"host_used_gib": 0, "limit_gib": SPARK_GIB, "held_gib": 0, "oom_kills": 0}
        self.gib, self.is_unified = SPARK_GIB if is_unified else gib, is_unified
        self.change(is_unified=is_unified)
        self._world = rig.share_card(self.gib) | {"version": version}
        self.card = SharedCard(self._world["shared_card"])
        if is_unified:
            rig.gpus(StubGpu(SPARK_GIB, name="NVIDIA GB10", ledger=str(self.card.ledger)))
        self.world()

    def world(self, **fields):
        self.rig.world(**self._world | fields)

    def change(self, **state):
        self._now |= state
        (draft := self._state.with_suffix(".new")).write_text(json.dumps(self._now))
        draft.replace(self._state)

    def safeserve(self, *words):
        places = {"root": str(ROOT), "state": str(self._state), "ledger": str(self.card.ledger)}
        code = _PRELUDE.format(**places, total=SPARK_GIB * GIB)
        return self.rig.spawn(sys.executable, "-c", code, *words, *self.rig.address)

    @property
    def taken_gib(self):
        return sum(self.card.holders().values()) / GIB
