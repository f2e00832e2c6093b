"""One run, from DATA to a run folder."""
