"""The protocol that priors follow, and one file for each prior."""
