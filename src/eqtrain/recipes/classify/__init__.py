"""Image classification, from scratch or from pretrained weights."""
