"""Questions put to the log: replay, explain, what-if and verify."""
