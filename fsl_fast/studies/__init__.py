"""`study`: a whole table from one recipe."""
