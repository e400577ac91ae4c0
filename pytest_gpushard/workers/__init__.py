"""Run tests on xdist workers: in phases, in balance, and through crashes."""
