"""Fixtures that the tests and the tools share. They import neither."""
