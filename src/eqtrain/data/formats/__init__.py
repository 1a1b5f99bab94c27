"""One reader for each file format. They return arrays or text, and do not interpret them."""
