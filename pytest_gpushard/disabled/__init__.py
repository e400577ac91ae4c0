"""Lists of disabled tests: reading, matching, and keeping them up to date."""
