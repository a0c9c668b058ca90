"""The spike-camera simulator, the datasets, the trainer and its tasks, and evaluation against ground truth."""
