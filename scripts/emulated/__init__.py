"""Measurements with the unmodified vLLM on emulated GPUs: the benchmark of real failures, and the calibration."""
