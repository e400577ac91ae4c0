"""A generated test of the whole loop: suite, shards, receipts and merge.

``draws`` makes a scenario from a seed, ``witness`` is the conftest that injects its faults and logs
what really happens, and ``play`` runs it and judges the merge from that log alone. A package, a
variable, a data file or the code may change between attempts. After a green merge, plain pytest
must pass in the final world.

CI plays a few fixed seeds. For more: ``python -m tests.loop FIRST_SEED COUNT [JOBS]``.
"""
