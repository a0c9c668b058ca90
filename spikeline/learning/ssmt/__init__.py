"""Training of the three reconstruction networks."""
