"""Models in the terms of other libraries: the way back from `pretrained`."""
