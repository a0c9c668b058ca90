"""Numba kernels.

A kernel whose last two parameters are a start and a stop index computes that range of its output, and is called
through `parallel_for`. Kernels do not check bounds, so the public function that launches one checks the shapes.
"""
