"""Reconstruction stages that use no neural network."""
