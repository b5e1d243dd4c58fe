"""Scaling laws: a sweep of runs, the laws that fit their losses, and the recipe that they predict."""
