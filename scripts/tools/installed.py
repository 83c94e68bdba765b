"""Runs the main job with the `safeserve` given as the argument, on the stand-in."""

import sys
import tempfile
from pathlib import Path

from tests.rigs.harness import Rig

with tempfile.TemporaryDirectory() as folder:
    rig = Rig(Path(folder))
    rig.world(gib=20)
    try:
        run = rig.spawn(sys.argv[1], rig.model(), *rig.address, env={"PYTHONPATH": ""}).ready()
        assert rig.complete() == 200 and len(rig.launches) == 2 and run.stop() == 0, run.err
        print(f"recovered in 2 launches with a context of {run.profile['max-model-len']} (simulated)")
    finally:
        rig.close()
