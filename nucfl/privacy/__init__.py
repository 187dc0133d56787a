"""Secure aggregation and differential privacy: masks, noise and the ledger."""
