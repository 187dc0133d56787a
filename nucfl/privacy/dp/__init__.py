"""Differential privacy: site.py enforces it, and server.py makes the most of what it leaves."""
