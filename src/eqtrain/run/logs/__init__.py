"""Where a run's scalars and pictures go."""
