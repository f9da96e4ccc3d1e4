"""Runs a dry run to its end without an event loop."""


def finished(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value
