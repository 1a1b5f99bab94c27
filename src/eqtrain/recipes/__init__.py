"""Complete training programs, written with the public names alone."""
