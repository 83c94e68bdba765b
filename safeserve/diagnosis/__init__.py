"""Log lines in; the stage at which vLLM failed, and its figures, out. No I/O."""
