"""The stacked predictive: tempered conjugate candidates, weighed on rows left out."""
