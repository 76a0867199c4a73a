"""Choosing among models and variables, and leaving rows out."""
