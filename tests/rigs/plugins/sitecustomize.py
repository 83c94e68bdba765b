"""Python runs this at start-up in every process that has the plugins on its path."""

import gc

# Importing vLLM makes millions of objects that stay alive. By default Python looks for garbage after every 700.
gc.set_threshold(200_000)
