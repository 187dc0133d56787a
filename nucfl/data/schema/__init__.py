"""The schema that all sites share, and how rows are brought to it."""
