"""Stopping and going on: what a checkpoint records, and what has changed since."""
