"""Each input's share of one row's risk, and its importance over many rows."""
