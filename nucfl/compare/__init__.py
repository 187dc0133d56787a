"""A grid of settings, methods and seeds, run and tabulated. docs/compare.md has the format."""
