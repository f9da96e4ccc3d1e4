"""Turns YAML nodes into dicts, lists and text that remember their lines."""

from collections.abc import Mapping
from typing import TypeAlias

import yaml

from sidecar.modelfile.mistakes import TOO_DEEP, Field, Mistake, dotted

Value: TypeAlias = "Table | Items | str | None"

NULLS = ("", "~", "null", "Null", "NULL")
_MAX_DEPTH = 64


class Table(dict[str, Value]):
    def __init__(self, line: int) -> None:
        self.line = line
        self.lines: dict[str, int] = {}


class Items(list[Value]):
    def __init__(self) -> None:
        self.lines: list[int] = []


def from_json(value: object) -> Value:
    """Converts a value that has been parsed already, and so has no lines."""
    if isinstance(value, Mapping):
        table = Table(0)
        table.update({str(key): from_json(each) for key, each in value.items()})
        table.lines = dict.fromkeys(table, 0)
        return table
    if isinstance(value, list | tuple):
        items = Items()
        items.extend(map(from_json, value))
        items.lines = [0] * len(items)
        return items
    return None if value is None else str(value)


def line_of(table: Table, field: Field) -> int:
    """Returns the line of a field or, if the file lacks it, of the nearest field around it."""
    value: Value = table
    line = table.line
    for step in field:
        if isinstance(value, Table) and isinstance(step, str) and step in value:
            line, value = value.lines[step], value[step]
            continue
        if not isinstance(value, Items) or not isinstance(step, int):
            break
        line, value = value.lines[step], value[step]
    return line


class Builder:
    """Builds one document. It adds each mistake to `mistakes`, and carries on."""

    def __init__(self, file: str, first_line: int, mistakes: list[Mistake]) -> None:
        self._file = file
        self._first_line = first_line
        self._mistakes = mistakes
        self._built: dict[yaml.Node, Value] = {}  # An alias shares its anchor's value.

    def line(self, node: yaml.Node) -> int:
        return self._first_line + int(node.start_mark.line)

    def build(self, node: yaml.Node, field: Field = ()) -> Value:
        if not node.tag.startswith("tag:yaml.org,2002:"):
            self._note(node, field, "YAML tags mean nothing here. Remove it, or quote the value.")
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value in NULLS else str(node.value)
        if node in self._built:
            if self._built[node] is None:
                self._note(node, field, "this anchor is used inside itself. Remove the alias.")
        elif len(field) > _MAX_DEPTH:
            self._note(node, (), TOO_DEEP)
        else:
            self._built[node] = None
            make = self._table if isinstance(node, yaml.MappingNode) else self._items
            self._built[node] = make(node, field)
        return self._built.get(node)

    def _items(self, node: yaml.Node, field: Field) -> Items:
        items = Items()
        for index, child in enumerate(node.value):
            items.append(self.build(child, (*field, index)))
            items.lines.append(self.line(child))
        return items

    def _table(self, node: yaml.Node, field: Field) -> Table:
        table = Table(self.line(node))
        bases: list[Table] = []
        for key_node, child in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                self._note(key_node, field, "a key must be text. Is a {{ template }} unfilled?")
                continue
            key = key_node.value
            value = self.build(child, (*field, key))
            if key == "<<" and not key_node.style:
                bases += self._bases(key_node, (*field, key), value)
            elif key in table:
                self._note(key_node, (*field, key), _twice(key, table.lines[key]))
            else:
                table[key], table.lines[key] = value, self.line(key_node)
        for base in bases:
            for key, value in base.items():
                if key not in table:
                    table[key], table.lines[key] = value, base.lines[key]
        return table

    def _bases(self, node: yaml.Node, field: Field, value: Value) -> list[Table]:
        given = value if isinstance(value, Items) else [value]
        bases = [base for base in given if isinstance(base, Table)]
        if len(bases) < len(given):
            self._note(node, field, "only mappings can be merged. Write <<: *anchor.")
        return bases

    def _note(self, node: yaml.Node, field: Field, message: str) -> None:
        inside = field[1:] if field and isinstance(field[0], int) else field
        self._mistakes.append(Mistake(self._file, self.line(node), dotted(inside), message))


def _twice(key: str, first_line: int) -> str:
    starts_a_model = key in ("name", "apiVersion", "kind")
    way_out = "Put a line of --- between two models." if starts_a_model else "Keep one."
    return f"given twice, first on line {first_line}. {way_out}"
