"""Training of the saliency network, on scenes simulated from image and mask pairs, or on recordings with masks."""
