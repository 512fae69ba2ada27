"""Fitting a stack of wrappers: split once, train once, and fit each step."""
