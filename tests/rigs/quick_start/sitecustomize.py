"""Python runs this at start-up in every process that has this folder on its path."""

import gc
import os

# Importing vLLM makes millions of objects that stay alive. By default Python looks for garbage after every 700.
usual = gc.get_threshold()
gc.set_threshold(200_000)


def collect_as_usual():
    """Garbage in vLLM's engine can hold GPU memory, so there nothing may be collected later than it would be."""
    gc.freeze()
    gc.set_threshold(*usual)


os.register_at_fork(after_in_child=collect_as_usual)
