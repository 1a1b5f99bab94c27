"""One reader for each file format. None of them knows what the contents are for."""
