"""Checks on data that has been read."""
