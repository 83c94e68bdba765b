"""Model shape, GPU and flags in; the memory budget out. No I/O."""
