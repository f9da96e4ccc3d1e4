"""Prints the signatures of the names on standard input, as JSON. It runs under any release."""

import inspect
import json
import pkgutil
import sys


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [[p.name, p.kind.name, p.default is p.empty] for p in found]


def surface(thing):
    """What can be called, by the member's name. The thing itself is under ""."""
    members = [name for name in dir(thing) if name[0] != "_"] if inspect.isclass(thing) else []
    return {"": parameters(thing)} | {n: parameters(getattr(thing, n, None)) for n in members}


if __name__ == "__main__":
    json.dump(
        {name: surface(pkgutil.resolve_name(name)) for name in json.load(sys.stdin)}, sys.stdout
    )
