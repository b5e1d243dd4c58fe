"""Blocks and attention that only some published models use."""
