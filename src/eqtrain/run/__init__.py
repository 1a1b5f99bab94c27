"""Many updates: the loop, evaluation, and everything that a run folder holds."""
