"""Data sets of images. `opening` chooses a reader, and each reader returns `ImageSource`s."""
