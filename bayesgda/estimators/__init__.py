"""The scikit-learn face: input checks, labels, names and warnings."""
