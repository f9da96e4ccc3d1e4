"""The file in which a node saves the owners, specs, deletions and statuses that it last saw.

It is an SQLite database, so that one changed record costs one small write, and a crash leaves the
last whole state. The records are the bytes that etcd holds, under the same keys.
"""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from mesh.lineage import Bookmark, Landmark
from sidecar.protocols.pb import etcd_pb2 as pb

_FORMAT = 1
_TABLES = (
    "CREATE TABLE records (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID",
    "CREATE TABLE bookmark (mesh_id, revision, landmark_key, landmark_revision, changes, at)",
)

Rows = Mapping[bytes, bytes | None]  # None removes a key.


class SavedError(Exception):
    """The file cannot be read or written."""


class Saved(NamedTuple):
    bookmark: Bookmark
    records: list[pb.KeyValue]


class SavedFile:
    """The SQLite file on this node's disk. Its methods block, and raise `SavedError`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Saved | None:
        with self._explained():
            if not self.path.exists():
                return None
            with self._opened(self.path) as database:
                bookmark = _bookmark(database)
                # As in etcd's lists, owners come before the specs that they keep private.
                rows = database.execute("SELECT key, value FROM records ORDER BY key")
                records = [pb.KeyValue(key=key, value=value) for key, value in rows]
        return Saved(bookmark, records)

    def replace(self, bookmark: Bookmark, rows: Rows) -> None:
        with self._explained():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            (new := self.path.with_suffix(".new")).unlink(missing_ok=True)
            with self._opened(new) as database:
                for statement in (f"PRAGMA user_version = {_FORMAT}", *_TABLES):
                    database.execute(statement)
                _write(database, bookmark, rows)
            # Otherwise SQLite would replay a failed write's journal into the new file.
            Path(f"{self.path}-journal").unlink(missing_ok=True)
            new.replace(self.path)

    def update(self, before: Bookmark, bookmark: Bookmark, rows: Rows) -> None:
        """Writes changed rows. It fails unless the file is still at the bookmark `before`."""
        with self._explained(), self._opened(self.path, "rw") as database:
            if _bookmark(database) != before:
                raise sqlite3.DataError("something else has changed it")
            _write(database, bookmark, rows)

    def set_aside(self) -> Path:
        """Renames a file that this node will not use, as it may be the only copy of its specs."""
        with self._explained():
            return self.path.replace(self.path.with_suffix(".unused"))

    @contextmanager
    def _opened(self, path: Path, mode: str = "rwc") -> Iterator[sqlite3.Connection]:
        """Opens the database, and runs the block as one transaction."""
        address = f"{path.as_uri()}?mode={mode}"
        with closing(sqlite3.connect(address, uri=True)) as database, database:
            yield database

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, ValueError, TypeError) as error:  # Damage shows as any.
            raise SavedError(f"{self.path}: {error}") from None


def _bookmark(database: sqlite3.Connection) -> Bookmark:
    [found] = database.execute("PRAGMA user_version").fetchone()
    if found != _FORMAT:
        raise sqlite3.DataError(f"it has format {found}, and this release reads {_FORMAT}")
    row = database.execute("SELECT * FROM bookmark").fetchone()
    if tuple(map(type, row)) != (bytes, int, bytes, int, int, float) or not row[0].strip():
        raise sqlite3.DataError("it is damaged")
    return Bookmark(row[0], row[1], Landmark(*row[2:4]), *row[4:])


def _write(database: sqlite3.Connection, bookmark: Bookmark, rows: Rows) -> None:
    puts = ((key, value) for key, value in rows.items() if value)
    database.executemany("INSERT OR REPLACE INTO records VALUES (?, ?)", puts)
    deletions = ((key,) for key, value in rows.items() if value is None)
    database.executemany("DELETE FROM records WHERE key = ?", deletions)
    database.execute("DELETE FROM bookmark")
    fields = (bookmark.mesh_id, bookmark.revision, *bookmark.landmark, *bookmark[3:])
    database.execute("INSERT INTO bookmark VALUES (?, ?, ?, ?, ?, ?)", fields)
