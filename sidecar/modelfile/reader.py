"""Reads many model files together, and gives either every document or every mistake."""

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from mesh.owners import Owner
from mesh.spec import Spec
from sidecar.modelfile import inputs, kserve, owner, syntax
from sidecar.modelfile.inputs import Input
from sidecar.modelfile.mistakes import TOO_DEEP, Field, Flaw, Mistake, ModelFileError, dotted, shown
from sidecar.modelfile.model import interpret
from sidecar.modelfile.tree import Builder, Items, Table, Value, from_json, line_of

_NOTHING = "holds no model. Give at least a name and a source, or [] to mean none."
_ONLY_OWNERS = (
    "holds owners and no model, so every model would be pruned. "
    "Add the models, or a document [] to mean none."
)


def read(paths: Sequence[str], for_pruning: bool = False) -> list[Owner | Spec]:
    """Returns the owners and then the specs in these files, folders or "-" for standard input, each
    in the order written.

    Input with nothing in it is a mistake, unless it says so with `[]`: a pipe whose writer
    failed must not look like a wish to prune every model. With `for_pruning`, a blank file
    among others is a mistake too, and so is input that has only owners.
    """
    reader = _Reader()
    with _collector_paused():
        for path in paths:
            reader.take_path(path)
    if not reader.mistakes and not reader.specs and not reader.saw_empty_list:
        if for_pruning or not reader.owners:
            message = _ONLY_OWNERS if reader.owners else _NOTHING
            reader.mistakes += [Mistake(inputs.label(path), 0, "", message) for path in paths]
    elif for_pruning:
        message = "is empty, so its models would be pruned. Remove it, or write [] to mean none."
        reader.mistakes += [Mistake(file, 0, "", message) for file in reader.blank_files]
    if reader.mistakes:
        # A mistake in an anchor turns up once for each model that uses it.
        raise ModelFileError(dict.fromkeys(reader.mistakes))
    return [*reader.owners, *reader.specs]


def names_in(file: str) -> set[str]:
    """Returns the models that have a name and a source in a file, whatever else is wrong."""
    reader = _Reader()
    reader.take_path(file)
    return {spec.name for spec in reader.specs if spec.name and spec.recipe.source}


def from_fields(models: Iterable[Mapping[str, object] | Owner]) -> list[Owner | Spec]:
    """Reads a program's models and owners. Relative sources start at its working folder."""
    reader = _Reader()
    for number, given in enumerate(models, 1):
        fields = owner.as_given(given) if isinstance(given, Owner) else given
        label = f"{'document' if owner.is_owner(fields) else 'model'} {number}"
        try:
            reader.take_document(Input(label, Path.cwd(), ""), from_json(fields), 0)
        except RecursionError:
            reader.mistakes.append(Mistake(label, 0, "", TOO_DEEP))
    if reader.mistakes:
        raise ModelFileError(reader.mistakes)
    return [*reader.owners, *reader.specs]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would double the time that a long list takes."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Reader:
    def __init__(self) -> None:
        self.specs: list[Spec] = []
        self.owners: list[Owner] = []
        self.mistakes: list[Mistake] = []
        self.saw_empty_list = False
        self.blank_files: list[str] = []
        self._named_at: dict[tuple[type, str], str] = {}

    def take_path(self, path: str) -> None:
        try:
            for file in inputs.files(path):
                self._take_file(file)
        except ModelFileError as error:
            self.mistakes += error.mistakes

    def _take_file(self, file: str) -> None:
        first = len(self.mistakes)
        try:
            given = inputs.load(file)
            if not given.text.strip():
                self.blank_files.append(given.file)
            for node, first_line in syntax.documents(given.file, given.text):
                builder = Builder(given.file, first_line, self.mistakes)
                self.take_document(given, builder.build(node), builder.line(node))
        except ModelFileError as error:
            self.mistakes += error.mistakes
        self.mistakes[first:] = sorted(self.mistakes[first:], key=lambda mistake: mistake.line)

    def take_document(self, given: Input, document: Value, line: int) -> None:
        if isinstance(document, Table) and kserve.is_list(document):
            if not isinstance(document.get("items"), Items):
                message = "must be a list. Put the InferenceServices under it."
                self._note(given, document, Flaw(("items",), message))
                return
            document = document["items"]
        if isinstance(document, Items):
            self.saw_empty_list |= not document
            entries = list(zip(document, document.lines, strict=True))
        else:
            entries = [(document, line)]
        for entry, at in entries:
            if isinstance(entry, Table) and owner.is_owner(entry):
                found, flaws = owner.interpret(entry)
                self.owners.append(found)
                self._note_all(given, entry, found, ("name",), flaws)
            elif isinstance(entry, Table):
                self._take_model(given, entry)
            elif entry is not None:
                message = "this is not a model. Write fields such as name: and source:, one a line."
                self.mistakes.append(Mistake(given.file, at, "", message))

    def _take_model(self, given: Input, table: Table) -> None:
        name_at: Field = ("name",)
        if kserve.is_resource(table):
            translation = kserve.Translation(table)
            spec, flaws = translation.interpreted(given.folder)
            name_at = translation.origin(name_at)
        else:
            spec, flaws = interpret(table, given.folder)
        self.specs.append(spec)
        self._note_all(given, table, spec, name_at, flaws)

    def _note_all(
        self, given: Input, table: Table, found: Owner | Spec, name_at: Field, flaws: list[Flaw]
    ) -> None:
        named = type(found), found.name  # An owner and a model may have the same name.
        if first := self._named_at.get(named):
            message = f"{shown(found.name)} is also defined at {first}. Rename or remove one."
            flaws.append(Flaw(name_at, message))
        elif found.name:
            self._named_at[named] = f"{given.file}:{line_of(table, name_at)}".removesuffix(":0")
        for flaw in flaws:
            self._note(given, table, flaw)

    def _note(self, given: Input, table: Table, flaw: Flaw) -> None:
        line = line_of(table, flaw.field)
        self.mistakes.append(Mistake(given.file, line, dotted(flaw.field), flaw.message))
