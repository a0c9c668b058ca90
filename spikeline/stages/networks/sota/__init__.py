"""The spiking saliency network, based on SOTA (Liu et al. 2025)."""
