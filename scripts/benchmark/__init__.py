"""safeserve against its alternatives, on the stand-in. Run it with `scripts/bench`; every figure is simulated."""
