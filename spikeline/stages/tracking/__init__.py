"""The detection of moving objects, and their association into tracks."""
