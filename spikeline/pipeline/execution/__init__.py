"""Schedules tasks, runs them and commits their outputs."""
