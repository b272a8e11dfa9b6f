"""Runs the built-in step on real data, in the caller's process."""
