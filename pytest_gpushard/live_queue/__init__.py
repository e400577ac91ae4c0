"""Let the shards of a run take their tests from one queue on a Valkey or Redis server.

The first shard to arrive puts a ``Layout`` on the server, which numbers the units of work. After
that the shards speak only of ranges of those numbers:

- ``layout.py`` numbers the units, and ``choice.py`` chooses the next range. Neither does I/O.
- ``server.py`` runs the two Lua scripts that change the queue atomically.
- ``member.py`` claims ranges for one shard, and keeps their leases alive.
- ``naming.py`` says which runs share a queue.

The queue only spreads the work. The merge proves the run from the receipts alone.
"""
