"""Whether a command fits, and on what it would. No I/O.

`judge` alone says whether given settings fit a GPU. `verdict` asks it about the command as given and about the
search's remedy, and `layouts`, `sharing` and `checking` ask through those two, so their answers cannot disagree.
"""
