"""Storage raises only `SourceError`, whose text is safe to store and to log."""

import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from mesh import humanize
from mesh.owner_limits import Excess
from mesh.sources import without_credentials
from mesh.state import Fault, Problem

_MAX_CAUSE = 800
_SHORTEST_SECRET = 4  # Hiding anything shorter would only garble the sentence.


class SourceError(Exception):
    def __init__(self, cause: str, fault: Fault = Fault.ERROR, lasting: bool = False) -> None:
        cause = " ".join(redacted(cause).split())[:_MAX_CAUSE]
        self.problem = Problem(fault, cause.encode(errors="replace").decode(), lasting=lasting)
        super().__init__(self.problem.cause)


class Interrupted(SourceError):
    """The store is busy, down or cut off, so the same request may work later."""

    def __init__(self, cause: str, asked_s: float = 0) -> None:
        super().__init__(cause)
        self.asked_s = asked_s  # How long the server has asked to be left alone.


class DiskFull(SourceError):
    """This node's disk cannot hold the files, wherever they come from."""


class LinkLeadsOutside(SourceError):
    """The source is inside `--allow-source`, but a link in it leads outside."""


class OverLimit(SourceError):
    """The model's owner may not read this. A status shows the text, so it lists no allowance."""

    def __init__(self, excess: Excess) -> None:
        super().__init__(str(excess._replace(allowed="")), lasting=True)
        self.excess = excess


def refusal(cause: str) -> SourceError:
    """Returns the error for files that must fail in the same way until someone changes them."""
    return SourceError(cause, lasting=True)


def outside(url: str, prefixes: Sequence[str], is_link: bool = False) -> SourceError:
    allowed = f"this node's --allow-source ({', '.join(prefixes)})"
    if not is_link:
        return SourceError(f"{url} is outside {allowed}")
    return LinkLeadsOutside(
        f"{url} is a link that leads outside {allowed}. "
        "Put the files themselves in its place, or allow the folder that they are in.",
        lasting=True,
    )


def changed(source: str) -> SourceError:
    return SourceError(
        f"the files at {source} have changed since they were inspected. "
        "Give each version a path of its own to keep the old one loadable.",
        Fault.CHANGED,
    )


def too_large(source: str, size_bytes: int, limit_bytes: int) -> SourceError:
    return SourceError(
        f"{source} holds {humanize.size(size_bytes)}, over the limit of "
        f"{humanize.size(limit_bytes)}. Raise --max-model-size if that is meant."
    )


def stalled(source: str, timeout_s: float, suspects: str) -> SourceError:
    return Interrupted(
        f"reading {source} stalled for {humanize.duration(timeout_s)}. "
        f"Check {suspects}, or raise --download-stall-timeout."
    )


def redacted(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return without_credentials(text)


@contextmanager
def explained(source: str) -> Iterator[None]:
    """Turns any error into a `SourceError`, and drops its causes, which may quote credentials."""
    try:
        yield
    except Exception as error:
        explanation = _explanation(source, error)
        explanation.__context__ = None
        raise explanation from None


def _explanation(source: str, error: Exception) -> SourceError:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, SourceError):
        return error
    if not isinstance(error, OSError):
        return SourceError(f"{source} could not be read: {type(error).__name__}: {error}")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return SourceError(
            f"this node's disk is too full for {source}. Free some space or enlarge the volume."
        )
    return SourceError(f"{source} could not be stored on this node: {error}. Check --model-dir.")
