"""Networks from an image to a vector of features, one family to a file."""
