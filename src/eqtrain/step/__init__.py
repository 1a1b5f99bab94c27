"""One update as a pure function: the state, the loss, precision and accumulation."""
