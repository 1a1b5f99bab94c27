"""Mixed precision: policies, the casts that they call for, and loss scaling."""
