"""Saving and loading: the file, its format, and migrations from earlier formats."""
