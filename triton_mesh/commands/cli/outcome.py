"""How a command that changes models reports: line by line, or as one JSON document at its end."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import typer

from mesh.state import TrialResult
from triton_mesh import Change, Mesh, MeshError, ModelStatus, Verdict
from triton_mesh.commands.cli.common import connected, print_json, say


@dataclass
class Outcome:
    mesh: Mesh
    as_json: bool = False
    changes: list[Change] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    models: dict[str, ModelStatus] = field(default_factory=dict)  # The latest of each.
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # From verify and promote.
    verifies: bool = False
    errors: list[MeshError] = field(default_factory=list)

    def say(self, text: str) -> None:
        say(text, err=self.as_json)

    @contextmanager
    def noting_error(self) -> Iterator[None]:
        try:
            yield
        except MeshError as error:
            self.errors.append(error)
            self._note(error.models)

    def progress(self) -> Callable[[ModelStatus], None]:
        """Returns the `on_change` for a wait that begins now."""
        started = time.monotonic()

        def show(status: ModelStatus) -> None:
            before = self.models.get(status.name)
            self._note([status])
            said = self._lines(before) if before and self.verifies else []
            for line in self._lines(status):
                if line not in said:
                    self.say(f"{time.monotonic() - started:5.1f}s  {line}")

        return show

    def wait(self, models: Sequence[str], timeout_s: float | None, retries: bool = True) -> None:
        show = self.progress()
        self._note(self.mesh.wait(*models, timeout=timeout_s, retries=retries, on_change=show))

    def _lines(self, status: ModelStatus) -> list[str]:
        verdict = status.verdict if self.verifies else None
        is_news = verdict and (verdict.new or verdict.result != TrialResult.PENDING)
        return [status.summary, verdict.summary] if verdict and is_news else [status.summary]

    def _note(self, statuses: Sequence[ModelStatus]) -> None:
        self.models |= {status.name: status for status in statuses}
        if self.verifies:
            self.verdicts |= {each.name: each.verdict for each in statuses if each.verdict}


@contextmanager
def reported(server: str, as_json: bool) -> Iterator[Outcome]:
    with connected(server) as mesh:
        outcome = Outcome(mesh, as_json)
        with outcome.noting_error():
            yield outcome
    for error in outcome.errors:
        say(error.message, err=True)
    if as_json:
        errors = [{"code": error.code, "message": error.message} for error in outcome.errors]
        document = {"changes": outcome.changes, "messages": outcome.messages}
        models = [status for _, status in sorted(outcome.models.items())]
        verdicts = [verdict for _, verdict in sorted(outcome.verdicts.items())]
        print_json(
            {"ok": not errors, **document, "models": models, "verdicts": verdicts, "errors": errors}
        )
    if outcome.errors:
        raise typer.Exit(1)
