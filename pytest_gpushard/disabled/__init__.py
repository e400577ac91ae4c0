"""Skip or quarantine the tests on lists of disabled tests, and keep those lists up to date.

``formats`` parses a list into ``entries``, ``lists`` picks those in force, and ``plugin`` applies
them. ``triage`` proposes changes from the history, and ``changes`` makes them in a list or in
``issues``.
"""
