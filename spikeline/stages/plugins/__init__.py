"""Imports and fingerprints user-defined stages."""
