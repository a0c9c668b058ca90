"""Estimates a sensor profile from ordinary recordings, in which the scene moves over the sensor."""
