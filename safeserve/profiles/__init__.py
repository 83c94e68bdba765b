"""Profiles, their records, the store that holds them, and exports."""
