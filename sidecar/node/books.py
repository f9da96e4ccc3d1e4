"""Keeps the books of `mesh.figures`: this node's own, and those that departed nodes have left."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from mesh.figures import SLICE_S, UNSERVED, Book, Portion, Series, SparseTally
from mesh.node.context import Context
from mesh.node.local_copy import LocalCopy
from mesh.tally import BOUNDS_S
from sidecar.base.concurrency import in_slices
from sidecar.protocols.pb import reports_pb2 as pb


class _Inherited(NamedTuple):
    taken_at: float
    book: Book


class Books:
    def __init__(self, context: Context) -> None:
        self._context, self._own = context, Book()
        self._inherited: dict[str, _Inherited] = {}  # By origin. Each expires with its last call.

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SLICE_S)
            await in_slices(list(self._context.resident), self.read)
            for book in (self._own, *(each.book for each in self._inherited.values())):
                await in_slices(list(book.models), partial(book.expire, now=time.time()))
            self._inherited = {name: it for name, it in self._inherited.items() if it.book.models}

    def read(self, local: LocalCopy) -> None:
        """Enters a copy's latest requests. Call this also as the copy goes."""
        model, revision = local.slot
        status = self._context.fleet.statuses.get(model)
        shadow = status and status.shadow_percent and status.target and status.target.id == revision
        self._own.read(model, Series(revision, bool(shadow)), local.requests.history, time.time())

    def note_unserved(self, model: str, elapsed_s: float) -> None:
        figures = SparseTally({bisect_left(BOUNDS_S, elapsed_s): 1}, errors=1, total_s=elapsed_s)
        self._own.enter(model, Portion(Series(UNSERVED), 0, figures), time.time())

    async def statement(
        self, models: Collection[str] = (), for_heir: bool = False
    ) -> pb.TalliesResponse:
        """States the figures of these models, or of all if none is named."""

        async def fill(message: pb.TalliesResponse, book: Book) -> None:
            def add(model: str) -> None:
                for series, ago, figures in book.portions(model, time.time(), for_heir):
                    message.tallies.add(
                        model=model,
                        revision=series.revision,
                        shadow=series.shadow,
                        ago=ago,
                        counts=figures.counts,
                        errors=figures.errors,
                        mistakes=figures.mistakes,
                        total_s=figures.total_s,
                    )

            await in_slices(models or list(book.models), add)

        response = pb.TalliesResponse(origin=self._context.node.boot, taken_at=time.monotonic())
        copies = [each for each in self._context.resident if not models or each.slot[0] in models]
        await in_slices(copies, self.read)
        await fill(response, self._own)
        for origin, (taken_at, book) in list(self._inherited.items()):
            await fill(response.inherited.add(origin=origin, taken_at=taken_at), book)
        return response

    async def inherit(self, handed: pb.TalliesResponse) -> None:
        for statement in (handed, *handed.inherited):
            book = await _book_of(statement)
            known = self._inherited.get(statement.origin)
            if known is None or known.taken_at < statement.taken_at:
                self._inherited[statement.origin] = _Inherited(statement.taken_at, book)


def portion_in(tally: pb.Tally, passed: int = 0) -> Portion:
    """`passed` is the number of slices since the tally was stated."""
    counts = tally.counts
    figures = SparseTally(
        {p: counts[p] for p in counts}, tally.errors, tally.mistakes, tally.total_s
    )
    return Portion(Series(tally.revision, tally.shadow), tally.ago + passed, figures)


async def _book_of(statement: pb.TalliesResponse) -> Book:
    book, now = Book(), time.time()
    await in_slices(statement.tallies, lambda each: book.enter(each.model, portion_in(each), now))
    return book
