"""Training of the `demosaic` network."""
