"""The model servers that a node can run beside, behind the one interface in `interface`."""
