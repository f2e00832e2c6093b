"""Labelling an unsorted archive: the answers, what to ask next, and when to stop."""
