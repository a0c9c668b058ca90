"""File access through fsspec: locations, atomic writes and locks."""
