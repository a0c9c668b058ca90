"""The network of `reconstruct-fast`, and the motion-compensated features that it blends."""
