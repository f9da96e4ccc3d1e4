"""A program that compiles a model's Python code, and never runs it.

It reads the files and the names of those that the server imports as JSON, and writes the first
mistake of each file that those lead to. It imports nothing but the standard library.
"""

import ast
import json
import posixpath
import sys
from collections.abc import Iterator


def mistakes(files: dict[str, str], entries: list[str]) -> Iterator[tuple[str, int, str]]:
    """Yields a file's name, the line and the message. Each character of a file is one byte."""
    pending, seen = [(name, posixpath.dirname(name)) for name in entries], set()
    while pending:
        name, root = pending.pop()
        if name in seen or name not in files:
            continue
        seen.add(name)
        try:
            tree = ast.parse(files[name].encode("latin-1"), name)
            compile(tree, name, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            yield name, getattr(error, "lineno", 0) or 0, getattr(error, "msg", str(error))
        else:
            pending += [(imported, root) for imported in _imports(tree, name, root)]


def _imports(tree: ast.Module, name: str, root: str) -> Iterator[str]:
    """Yields the files that a module may import whenever it loads. An import in a function or a
    `try` may never run, or be allowed to fail."""
    for statement in tree.body:
        if isinstance(statement, ast.Import):
            folder, modules = root, [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            folder = posixpath.join(name, *[".."] * statement.level) if statement.level else root
            modules = [f"{statement.module or ''}.{alias.name}" for alias in statement.names]
        else:
            continue
        for module in modules:
            path = folder
            for word in filter(None, module.split(".")):
                path = posixpath.normpath(posixpath.join(path, word))
                yield from (f"{path}.py", f"{path}/__init__.py")


if __name__ == "__main__":
    json.dump(list(mistakes(*json.load(sys.stdin))), sys.stdout)
