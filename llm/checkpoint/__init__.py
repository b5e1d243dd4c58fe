"""Saving and restoring named trees of sharded arrays. The only package that knows Orbax and TensorStore."""
