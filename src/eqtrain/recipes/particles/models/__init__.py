"""The simulators. Each maps a `Graph` to one normalised vector for each particle."""
