"""What a node makes of the memory that it sees in use: copies' true sizes, and leaks."""
