"""The scikit-learn face: options in, a `FittedModel` held, warnings out."""
