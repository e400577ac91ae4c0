"""Tell flaky tests from broken and healthy ones. Nothing here does I/O."""
