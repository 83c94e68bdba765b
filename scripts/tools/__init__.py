"""The programs behind the entry scripts beside this folder."""
