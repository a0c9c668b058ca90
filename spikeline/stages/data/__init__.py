"""The values on graph edges: spikes, intervals and frames."""
