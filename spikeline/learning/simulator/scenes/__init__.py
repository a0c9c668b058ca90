"""Scene types, which provide light and ground truth to the simulated sensor."""
