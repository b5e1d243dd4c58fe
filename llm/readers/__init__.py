"""Readers of users' files: text, JSON, CSV, Parquet, Arrow, WET, TFDS and token files. Start at `inputs`."""
