"""Readers of bit-packed camera files (`.dat`)."""
