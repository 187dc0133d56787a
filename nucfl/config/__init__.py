"""The config: its sections, how values are read and merged, and a site's policy."""
