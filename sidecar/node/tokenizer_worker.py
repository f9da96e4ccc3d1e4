"""A program that runs one tokenizer, whose file is a model's own and may loop or swell.

Jobs and answers are each a line with a word and a size, and then that many bytes. The first job is
the tokenizer's file. The program is run by its path, so that it starts without importing the
sidecar.
"""

import json
import resource
import signal
import sys

from tokenizers import Tokenizer

_CPU_S = 20.0
_MEMORY_BYTES = 2 * 2**30


class _Refused(Exception):
    """The job is at fault, and not the tokenizer."""


class _Jobs:
    """Each method is a job, as `TokenizeRequest` in proto/peer.proto describes them."""

    def __init__(self, file: bytes) -> None:
        self._tokenizer = Tokenizer.from_buffer(file)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def count(self, given: bytes, adds: bool) -> str:
        return str(len(self._ids(given.decode(errors="ignore"), adds)))

    def encode(self, given: bytes, adds: bool) -> str:
        return json.dumps(self._ids(given.decode(), adds), separators=(",", ":"))

    def decode(self, given: bytes, _: bool) -> str:
        return self._text(json.loads(given))

    def spell(self, given: bytes, adds: bool) -> str:
        ids = json.loads(given)
        added = self._ids("", adds)
        for before in range(len(added) + 1):  # The others are added after the text.
            text = self._text(ids[before : len(ids) - len(added) + before])
            if self._ids(text, adds) == ids:
                return text
        lacks = f", as it adds {added} to any text" if set(added) - set(ids) else ""
        raise _Refused(f"its tokenizer turns no text into these tokens{lacks}")

    def _ids(self, text: str, adds: bool) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=adds).ids
        return ids

    def _text(self, ids: list[int]) -> str:
        for each in set(ids):
            if each >= 2**32 or self._tokenizer.id_to_token(each) is None:
                raise _Refused(f"its tokenizer has no token {each}")
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    jobs = None
    while header := sys.stdin.buffer.readline().decode().split():
        (task, _, adds), given = header[0].partition("+"), sys.stdin.buffer.read(int(header[1]))
        signal.setitimer(signal.ITIMER_PROF, _CPU_S)  # Its signal ends the process.
        outcome, text = "done", ""
        try:
            if jobs:
                text = getattr(jobs, task)(given, bool(adds))
            else:
                jobs = _Jobs(given)
        except Exception as error:  # The library raises nothing more specific.
            outcome, text = "refused" if type(error) is _Refused else "failed", str(error)[:300]
        encoded = text.encode()
        sys.stdout.buffer.writelines((f"{outcome} {len(encoded)}\n".encode(), encoded))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
