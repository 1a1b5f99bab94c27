"""One module for each format. A reader only lists fields and yields their values."""
