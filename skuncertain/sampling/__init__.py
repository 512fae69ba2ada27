"""Estimators that make several predictions of each row."""
