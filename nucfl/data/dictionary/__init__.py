"""A study's dictionary of columns, units and values, and each file's mapping to it."""
