"""Optimisers, learning-rate schedules and LoRA."""
