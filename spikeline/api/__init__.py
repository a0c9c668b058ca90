"""The public functions. This is the only layer that imports both `pipeline` and `learning`."""
