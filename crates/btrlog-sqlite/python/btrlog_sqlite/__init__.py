"""Stock SQLite, with every commit in a btrlog log before it returns.

btrlog_sqlite.load(sqlite3.connect(":memory:"))
db = sqlite3.connect("file:app.db?vfs=btrlog&log=app", uri=True)
"""

from __future__ import annotations

import ctypes
import sqlite3
from pathlib import Path

__all__ = ["last_error", "load"]

_LIBRARY = str(Path(__file__).with_name("libbtrlog_sqlite.so"))


def load(connection: sqlite3.Connection) -> None:
    """Gives this process the VFS `btrlog`, for the connections that it opens from now on."""
    if not hasattr(connection, "enable_load_extension"):
        raise sqlite3.NotSupportedError(
            "this Python's sqlite3 cannot load extensions: use one built with --enable-loadable-sqlite-extensions"
        )
    # Its caller would believe that the file's commits are logged.
    path = connection.execute("PRAGMA database_list").fetchone()[2]
    if path and connection.execute("PRAGMA btrlog_role").fetchone() is None:
        raise ValueError(
            f'{path!r} is open without a log: load with sqlite3.connect(":memory:"), '
            'and then connect to "file:PATH?vfs=btrlog&log=NAME" with uri=True'
        )
    connection.enable_load_extension(True)
    try:
        connection.load_extension(_LIBRARY)
    finally:
        connection.enable_load_extension(False)


def last_error() -> str | None:
    """The cause of this thread's last failure in the extension, of which SQLite's own message says little."""
    copy = ctypes.CDLL(_LIBRARY).btrlog_sqlite_last_error
    copy.argtypes, copy.restype = [ctypes.c_char_p, ctypes.c_size_t], ctypes.c_size_t
    buffer = ctypes.create_string_buffer(1 << 14)
    copy(buffer, len(buffer) - 1)
    return buffer.value.decode(errors="replace") or None
