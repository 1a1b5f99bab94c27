"""Compiling a step without running it, and reading what it will need."""
