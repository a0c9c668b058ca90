"""Training of the `accurate_saliency` decoder, and labeling of images with it."""
