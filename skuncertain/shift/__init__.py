"""Noticing unfamiliar rows, and following the data when it moves."""
