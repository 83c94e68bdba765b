"""From the attempts so far to the next settings, or to the reason why there are none. No I/O.

`evidence` reads an OOM, and `learn` the other figures of a log. With those, `prediction` plays a start under any
settings. `search` tries the values in `setting_table` with the cache sizes in `headroom`, and takes what costs least by
`prices`. `cures` holds the failures that one known setting mends, and `choose` decides between the two.
"""
