"""Training of the network that merges the two passes of `reconstruct-two-way`."""
