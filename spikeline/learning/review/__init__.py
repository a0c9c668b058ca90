"""The training task for the review head of `transfer`."""
