"""Color recordings: the detection of a Bayer mosaic, the calls of gray stages on it, and demosaicing."""
