"""This node's duties: its copies, inspections, usage figures, its Triton's health, its drain."""
