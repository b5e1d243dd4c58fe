"""A step's memory, traffic and time, estimated without compiling, and the search for its best layout."""
