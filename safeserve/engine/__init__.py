"""vLLM's flags, defaults and differences between releases. No I/O."""
