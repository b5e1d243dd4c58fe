"""Starting a command on several hosts."""
