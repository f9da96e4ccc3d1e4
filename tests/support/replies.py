"""Drives a reply's reader as a sidecar does, with the parser in this process."""

import json
from typing import NamedTuple

from mesh.traffic.replies import parser
from mesh.traffic.replies.reader import Reader


class Reply(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: list = []  # noqa: RUF012


def read(reading, pieces, parse=parser.parse):
    reader, last = Reader(reading), len(pieces) - 1
    for number, piece in enumerate(pieces):
        reader.add(piece)
        if job := reader.job(number == last):
            reader.accept(job, parse(job))
    reader.end()
    reasoning, text, calls = reader.take()
    return Reply(reasoning, text, [(name, json.loads(arguments)) for name, arguments in calls])
