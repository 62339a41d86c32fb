"""Deliver each incident to each receiver: at least once, and normally exactly once."""
