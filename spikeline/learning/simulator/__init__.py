"""The spike-camera simulator: a scene renders light and ground truth, and a sensor converts the light to spikes."""
