"""Types and functions that every layer uses."""
