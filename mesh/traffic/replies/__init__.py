"""Splits a model's reply into reasoning, text and tool calls. Start at `reader`."""
