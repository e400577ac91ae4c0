"""Turn results into text for people and for other programs."""
