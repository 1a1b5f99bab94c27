"""The same training in other libraries, each as its own documentation writes it."""
