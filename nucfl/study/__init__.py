"""A study: a config that has been checked once, and the parts that it chooses on each side."""
