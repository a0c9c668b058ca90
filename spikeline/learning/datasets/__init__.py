"""Datasets on disk, shared by training and evaluation."""
