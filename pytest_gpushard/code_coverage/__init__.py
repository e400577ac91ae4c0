"""Measure code coverage over shards.

In a shard, ``plugin.py`` takes over pytest-cov's threshold, and ``measuring.py`` gathers what
coverage.py measured. ``archive.py`` keeps that beside the receipt. In the merge, ``combining.py``
joins the archives, and ``reports.py`` writes the reports.
"""
