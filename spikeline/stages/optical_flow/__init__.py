"""The refinement of optical flow at full resolution."""
