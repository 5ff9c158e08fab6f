"""Tables on the local disk, for what would otherwise fill memory as a job grows."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def temporary_table(columns: str) -> Iterator[sqlite3.Connection]:
    # SQLite unlinks a nameless database as it opens it, so not even kill -9 leaves it behind.
    database = sqlite3.connect("")
    try:
        database.execute("PRAGMA journal_mode = OFF")
        database.execute(f"CREATE TABLE items {columns}")
        yield database
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot keep a temporary table (TMPDIR says where): {error}") from error
    finally:
        database.close()


class NameSet:
    """A set of strings, of which it keeps only digests."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add(self, name: str) -> bool:
        """Returns whether it is new."""
        key = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=16).digest()
        return self._database.execute("INSERT OR IGNORE INTO items VALUES (?)", [key]).rowcount > 0


@contextmanager
def name_set() -> Iterator[NameSet]:
    with temporary_table("(digest BLOB PRIMARY KEY) WITHOUT ROWID") as database:
        yield NameSet(database)


def merge_sorted(runs: Iterable[list[tuple[int, bytes]]]) -> Iterator[bytes]:
    """The first value that each number has, in the order of the numbers.

    Each run is sorted, and the runs come in the order of their first numbers. heapq.merge would
    hold every run that overlaps another in memory.
    """
    with temporary_table("(number INTEGER PRIMARY KEY, value BLOB)") as database:
        for run in filter(None, runs):
            first_number, _ = run[0]
            # No later run has a lower number than this one's first, so those below it are final.
            query = "SELECT value FROM items WHERE number < ? ORDER BY number"
            for (value,) in database.execute(query, [first_number]):
                yield value
            database.execute("DELETE FROM items WHERE number < ?", [first_number])
            database.executemany("INSERT OR IGNORE INTO items VALUES (?, ?)", run)
        for (value,) in database.execute("SELECT value FROM items ORDER BY number"):
            yield value
