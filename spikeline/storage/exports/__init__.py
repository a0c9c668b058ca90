"""Exports a store's outputs as video, images and arrays."""
