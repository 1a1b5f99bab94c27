"""Random changes to one image. They run on the device, under `per_example`."""
