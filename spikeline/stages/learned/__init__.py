"""Stages that run a neural network. They can be imported without torch."""
