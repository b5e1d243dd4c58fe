"""Frozen config classes, from YAML."""
