"""What safeserve tells people and programs about a server.

Everything that happens is one `Event`, which the `Console` prints and hands to its listeners: the events file, the
attempt's log, the history, the metrics and systemd. `ServerState` adds events up, the same way for each of them.
"""
