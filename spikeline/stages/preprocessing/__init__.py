"""Stages that convert recordings and spikes to spikes or intervals."""
