"""Sources of examples for a `Loader`."""
