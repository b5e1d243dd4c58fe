"""Users' files, in any format, as documents."""
