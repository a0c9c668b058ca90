"""The network of the `accurate_saliency` stage: a trained decoder on a frozen DINOv2 backbone."""
