"""Triton kernels.

Each public function has the name and the arguments of its reference implementation in torch, by which
`dispatch.register_kernels` finds it.
"""
