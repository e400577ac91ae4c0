"""Share a nightly mode's time budget out over successive nights."""
