"""The workflows: the retry loop, serving, tuning and saving."""
