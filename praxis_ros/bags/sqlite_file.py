"""rosbag2's SQLite files, also truncated or damaged ones."""

import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from praxis_ros.bags.sqlite_pages import Pages, is_cut_short
from praxis_ros.bags.storage import (
    LARGE_BYTES,
    FileIndex,
    RawMessage,
    Topic,
    UnreadableFileError,
    Warn,
    absolute_topic,
)

JOURNALS = ("-wal", "-journal")
DAMAGED = "is cut short or damaged; the messages that are whole were read"
# SQLite's own message may quote damaged text, and a damaged size may exceed the memory.
DAMAGE_ERRORS = (sqlite3.Error, UnicodeError, MemoryError)


class SqliteFile:
    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._names: dict[int, str] = {}
        self._damaged = False

    def read_index(self, path: Path) -> FileIndex:
        with self._with_journal_applied(path) as complete, closing(_connect(complete)) as database:
            try:
                database.row_factory = sqlite3.Row
                rows = [dict(row) for row in database.execute("SELECT * FROM topics")]
                self._names = {row["id"]: absolute_topic(str(row["name"])) for row in rows}
            except (*DAMAGE_ERRORS, LookupError) as error:
                raise UnreadableFileError(f"it has no rosbag2 table of topics ({error})") from error
            spans = self._spans(database, complete)
        topics = [
            Topic(
                name=self._names[row["id"]],
                type=str(row.get("type")),
                encoding=row.get("serialization_format", "cdr"),
                count=spans.get(row["id"], (0,))[0],
                qos=str(row.get("offered_qos_profiles") or ""),
            )
            for row in rows
        ]
        return FileIndex(
            topics,
            start_ns=min((span[1] for span in spans.values()), default=0),
            end_ns=max((span[2] for span in spans.values()), default=0),
        )

    def messages(self, path: Path, topics: Collection[str]) -> Iterator[RawMessage]:
        wanted = {key: name for key, name in self._names.items() if name in topics}
        query = (
            f"SELECT timestamp, id, topic_id, CASE WHEN length(data) < {LARGE_BYTES} THEN data END "
            "FROM messages "
            f"WHERE topic_id IN ({','.join('?' * len(wanted))}) ORDER BY timestamp, id"
        )
        done = (-(2**63), 0)
        with self._with_journal_applied(path) as complete:
            if not self._damaged:
                try:
                    rows = _Database(complete)
                    for time_ns, row, topic, data in rows.database.execute(query, list(wanted)):
                        is_row = type(time_ns) is int and type(row) is int and topic in wanted
                        if not is_row or not isinstance(data, bytes | None):
                            raise sqlite3.DatabaseError
                        done = (time_ns, row)
                        yield RawMessage(time_ns, wanted[topic], data or partial(rows.read, row))
                    return
                except DAMAGE_ERRORS:
                    self._warn(DAMAGED)
            with complete.open("rb") as file:
                pages = Pages(file)
                for entry in pages.index():
                    time_ns, row, topic, cell = entry.tolist()
                    if topic in wanted and (time_ns, row) > done and (data := pages.data(cell)):
                        yield RawMessage(time_ns, wanted[topic], data)

    def _spans(self, database: sqlite3.Connection, path: Path) -> dict[int, tuple[int, ...]]:
        """Count, first time and last time of each topic's messages."""
        query = "SELECT topic_id, count(*), min(timestamp), max(timestamp) FROM messages GROUP BY 1"
        if not is_cut_short(path):
            try:
                rows = database.execute(query).fetchall()
                if all(type(value) is int for row in rows for value in row):
                    return {row[0]: tuple(row[1:]) for row in rows}
            except DAMAGE_ERRORS:
                pass
        self._damaged = True
        self._warn(DAMAGED)
        with path.open("rb") as file:
            index = Pages(file).index()
        times = {int(topic): index[index[:, 2] == topic, 0] for topic in np.unique(index[:, 2])}
        return {topic: (len(t), int(t[0]), int(t[-1])) for topic, t in times.items()}

    @contextmanager
    def _with_journal_applied(self, path: Path) -> Iterator[Path]:
        """The database, or a copy of it with its leftover journal applied.

        After a power loss the newest messages are still in a journal. SQLite can only apply that
        by writing, so it does so on a copy.
        """
        journals = [path.with_name(path.name + suffix) for suffix in JOURNALS]
        journals = [journal for journal in journals if journal.is_file() and journal.stat().st_size]
        if not journals:
            yield path
            return
        self._warn("was not closed; its journal was applied to a temporary copy")
        with tempfile.TemporaryDirectory(prefix="praxis-bag-") as folder:
            for source in (path, *journals):
                shutil.copyfile(source, Path(folder, source.name))
            copy = Path(folder, path.name)
            try:
                with closing(sqlite3.connect(copy)) as database:
                    database.execute("PRAGMA journal_mode=DELETE")
            except DAMAGE_ERRORS:
                self._warn(DAMAGED)
            yield copy


class _Database:
    """A database that stays open for as long as a message may still be read through it."""

    def __init__(self, path: Path) -> None:
        self.database = _connect(path)
        weakref.finalize(self, self.database.close)
        self._file = path.open("rb")  # now, as `path` may be a temporary copy
        weakref.finalize(self, self._file.close)

    def read(self, row: int) -> bytes | memoryview:
        try:
            with self.database.blobopen("messages", "data", row, readonly=True) as blob:
                return blob.read()
        except DAMAGE_ERRORS as error:
            pages, cells = self._recovered
            if row not in cells or (data := pages.data(cells[row])) is None:
                raise ValueError(error) from error
            return data

    @cached_property
    def _recovered(self) -> tuple[Pages, dict[int, int]]:
        """For damage that only shows inside a large message: the file position of each row."""
        pages = Pages(self._file)
        return pages, dict(pages.index()[:, [1, 3]].tolist())


def _connect(path: Path) -> sqlite3.Connection:
    # `immutable` keeps SQLite from creating -wal and -shm files, which even mode=ro does.
    uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
    database = sqlite3.connect(uri, uri=True, check_same_thread=False)
    database.execute("PRAGMA writable_schema=ON")  # also makes it open a file that is too short
    database.text_factory = lambda text: text.decode(errors="replace")
    return database
