"""A generated test of the whole loop: suite, shards, receipts and merge.

``scenario`` describes a suite and what goes wrong, and ``draws`` makes one from a seed. ``witness``
is the conftest that injects the faults and logs what really happens. ``play`` runs the scenario and
judges the merge's verdict and coverage from that log alone. A package, a variable, a data file or
the code may change between attempts, and a test file may move. After a green merge, plain pytest
must pass in the final world. No file that gpushard writes may hold the job's secret.
``gpu_use`` judges the recorded memory peaks and the autotuner's shortcuts.

CI plays ``tests/test_loop.py``. For more: ``python -m tests.loop FIRST_SEED COUNT [JOBS]``. That
prints each scenario that goes wrong. Shrink it, and add it to that file under a name.
"""
