"""Starting vLLM, watching it, probing it and starting it again."""
