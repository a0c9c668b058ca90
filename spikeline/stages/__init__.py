"""The stage interface and the built-in stages."""
