"""Measurements with the unmodified vLLM on emulated cards: the benchmark of real failures, and the calibration."""
