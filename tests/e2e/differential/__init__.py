"""The same calls go to a plain Triton and through a mesh, and the answers are compared."""
