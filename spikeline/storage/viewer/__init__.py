"""`spikeline view`: a web page, served on loopback, that plays a store's outputs."""
