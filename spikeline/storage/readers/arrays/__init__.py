"""Readers of array files (`.npy`, `.npz`, `.h5` and `.mat`)."""
