"""The side of a process that dispatches jobs and follows them."""
