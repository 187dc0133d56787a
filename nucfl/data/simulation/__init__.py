"""The rows of simulated sites: built-in data sets, and partitions of one source."""
