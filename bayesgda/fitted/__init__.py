"""A finished fit, and what can be computed from one."""
