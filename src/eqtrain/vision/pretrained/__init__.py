"""Weights that were trained with other libraries."""
