"""A diagnosis and the attempts so far in; the next settings, or why there are none, out. No I/O."""
