"""Maximum likelihood: labelled fits, EM, its starts, and the test for collapse."""
