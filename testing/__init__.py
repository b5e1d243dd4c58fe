"""What the tests and the tools share. It imports neither, and neither imports the other."""
