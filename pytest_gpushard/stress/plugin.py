"""Implement the mode ``stress``, which looks for bugs that a normal run hides."""
