"""Reads what a page asks to see. The address may be old or typed by hand, so a value that means
nothing is ignored, with a note that says so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from mesh.owners import Caller
from sidecar.ports.page.labels import LABELS
from sidecar.ports.page.model_index import SORTS, Search

_WORDS = 8
_QUOTED = 40


@dataclass(frozen=True, slots=True)
class Query:
    search: Search
    model_page: int
    node_words: list[str]
    node_page: int
    owner_words: list[str]
    owner_page: int
    whole: str  # The model whose texts are not to be cut.
    notes: list[str]

    @property
    def caller(self) -> Caller:
        return self.search.caller

    @classmethod
    def parse(cls, given: Mapping[str, str], caller: Caller) -> Self:
        notes = []

        def one_of(name: str, value: str, known: Sequence[str]) -> str:
            if not value or value in known:
                return value
            ignored = f'"{value[:_QUOTED]}" is not a {name}, and is ignored.'
            notes.append(f"{ignored} Use one of: {', '.join(known)}.")
            return ""

        def words(name: str) -> list[str]:
            return given.get(name, "").lower().split()[:_WORDS]

        def page(name: str) -> int:
            try:
                return int(given.get(name, 0))
            except ValueError:
                return 0

        state, sort = ("-".join(given.get(name, "").lower().split()) for name in ("state", "sort"))
        search = Search(
            tuple(words("models")),
            one_of("state", state, LABELS),
            column := one_of("column", sort.removeprefix("-"), SORTS),
            descending=bool(column) and sort.startswith("-"),
            caller=caller,
            owner=given.get("owner", ""),
        )
        nodes, owners = (words("nodes"), page("node_page")), (words("owners"), page("owner_page"))
        return cls(search, page("model_page"), *nodes, *owners, given.get("whole", ""), notes)
