"""A convolutional variational autoencoder (Kingma and Welling, 2013), sized after MiniVAE."""
