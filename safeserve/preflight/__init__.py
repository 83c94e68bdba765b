"""What can be learnt about the GPUs, the model, the host and vLLM before a launch."""
