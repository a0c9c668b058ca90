"""Compiled kernels for classic and learned stages. Each is tested against a reference implementation."""
