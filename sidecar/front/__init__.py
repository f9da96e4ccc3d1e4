"""The inference front: from a caller's bytes to a copy, and back."""
