"""Let the shards of a run take their tests from one queue on a Valkey or Redis server.

The first shard to arrive puts a ``Layout`` on the server, which numbers the units of work. After
that the shards speak only of ranges of those numbers:

- ``choice.py`` numbers the units, and chooses the next range. It does no I/O.
- ``server.py`` claims ranges and keeps their leases alive, through two atomic Lua scripts.
- ``plugin.py`` says which runs share a queue, and feeds the scheduler from it.

The queue only spreads the work. The merge proves the run from the receipts alone.
"""
