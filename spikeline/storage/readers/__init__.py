"""One `Recording` implementation per input format."""
