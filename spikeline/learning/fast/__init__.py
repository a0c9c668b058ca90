"""Training of the `fast` network."""
