"""Where requests go, and what happens to them on the way. Start at `request`."""
