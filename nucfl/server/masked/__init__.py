"""The server under secure aggregation: the same rounds and queries, added under masks."""
