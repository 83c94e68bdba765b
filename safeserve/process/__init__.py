"""One process tree of vLLM: starting it, passing on its signals and output, and ending it."""
