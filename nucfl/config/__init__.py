"""The config: its sections, how values are read and merged, and what a resume may change."""
