"""What looks at a step without changing its result: hints, digests and counts."""
