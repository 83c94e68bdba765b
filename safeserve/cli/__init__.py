"""The commands, their rendering, and the one place where errors become exit codes."""
