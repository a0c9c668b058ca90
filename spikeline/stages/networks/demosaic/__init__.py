"""Demosaicing with the samples of each color that the motion brings to a pixel."""
