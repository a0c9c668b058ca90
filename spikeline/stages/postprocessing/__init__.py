"""Stages that operate on reconstructed images."""
