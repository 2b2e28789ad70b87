"""`eval` and `analyze`: from episodes to results."""
