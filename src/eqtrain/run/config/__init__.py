"""Configurations, and how they are read. Nothing here imports JAX, so `--help` is quick."""
