"""The programs behind `scripts/`. They live here because most of them use the rigs."""
