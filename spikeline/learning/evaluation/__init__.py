"""Scores of stored outputs against ground truth."""
