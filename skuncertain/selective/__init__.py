"""Deciding which rows to accept, and which to send to a person."""
