"""Opens a connection for each worker in place of one that sqlite ties to the main thread."""

import sqlite3
from contextlib import closing
from typing import Any, NamedTuple

from .current import current

_EXTENSIONS = ("function_list", "collation_list")


class Recipe(NamedTuple):
    """The settings with which to open an equivalent connection."""

    files: dict[str, str]  # by schema name; "" for one that has to be copied from memory
    detect_types: int
    contents: bytes  # of that one, with what is not yet committed
    attributes: dict[str, Any]


def recipe_for(connection: sqlite3.Connection) -> Recipe | None:
    """Reads a connection's settings.

    None if it is closed, or has what no other connection can be given, such as functions.
    """
    try:
        with closing(sqlite3.connect(":memory:")) as plain:
            if any(
                _names(connection, f"pragma {x}") - _names(plain, f"pragma {x}")
                for x in _EXTENSIONS
            ):
                return None
        if _rows(connection, "select 1 from sqlite_temp_master"):
            return None
        listed = _rows(connection, "pragma database_list")
        files = {_text(name): _text(file) for _, name, file in listed if _text(name) != "temp"}
        if connection.in_transaction or not all(files.values()):
            if len(files) > 1:
                return None
            files = {"main": ""}
        is_copied = not files["main"] and _rows(connection, "select 1 from sqlite_master")
        contents = connection.serialize() if is_copied else b""
        names = (
            "isolation_level",
            "row_factory",
            "text_factory",
            *getattr(connection, "__dict__", ()),
        )
        attributes = {name: getattr(connection, name) for name in names}
        return Recipe(files, _detected_types(connection), contents, attributes)
    except sqlite3.Error:
        return None


def reopen(kind: type[sqlite3.Connection], recipe: Recipe) -> sqlite3.Connection:
    """Opens a connection for a worker, with sqlite's check of the thread turned off."""
    connection = sqlite3.Connection.__new__(kind)
    sqlite3.Connection.__init__(
        connection,
        recipe.files["main"] or ":memory:",
        detect_types=recipe.detect_types,
        check_same_thread=False,
    )
    for name, file in recipe.files.items():
        if name != "main":
            connection.execute("attach ? as ?", (file, name))
    if recipe.contents:
        connection.deserialize(recipe.contents)
    for name, value in recipe.attributes.items():
        setattr(connection, name, value)
    return connection


class _Cursor(sqlite3.Cursor):
    """Takes the place of a cursor that has run a query, whose remaining rows cannot be copied."""

    def _require_query(self) -> None:
        if self.description is None:
            current.ticket.refuse(
                "A sqlite cursor's query ran before the loader started, and a worker cannot take "
                "over its rows. Run the query in __iter__ or __getitem__."
            )

    def __next__(self) -> Any:
        self._require_query()
        return super().__next__()

    def fetchone(self) -> Any:
        self._require_query()
        return super().fetchone()

    def fetchmany(self, *args: Any, **kwargs: Any) -> list[Any]:
        self._require_query()
        return super().fetchmany(*args, **kwargs)

    def fetchall(self) -> list[Any]:
        self._require_query()
        return super().fetchall()


def new_cursor(connection: Any, has_run: bool, row_factory: Any, size: int) -> Any:
    if not isinstance(connection, sqlite3.Connection):  # it is refused, and so is its cursor
        return connection
    cursor = _Cursor(connection) if has_run else sqlite3.Cursor(connection)
    cursor.row_factory, cursor.arraysize = row_factory, size
    return cursor


def _rows(connection: sqlite3.Connection, query: str) -> list[Any]:
    with closing(sqlite3.Cursor(connection)) as cursor:  # which ignores the row_factory
        return cursor.execute(query).fetchall()


def _text(value: Any) -> str:
    return value if isinstance(value, str) else bytes(value).decode()


def _names(connection: sqlite3.Connection, query: str) -> set[str]:
    rows = _rows(connection, query)
    return {_text(row[1] if isinstance(row[0], int) else row[0]) for row in rows}


def _detected_types(connection: sqlite3.Connection) -> int:
    """Finds a connection's `detect_types` by trying both kinds, since sqlite does not tell."""
    found = 0
    with closing(sqlite3.Cursor(connection)) as cursor:
        if cursor.execute('select 1 as "a [b]"').description[0][0] == "a":
            found |= sqlite3.PARSE_COLNAMES
    converted, before = [], sqlite3.converters.get("INT")

    def convert(value: bytes) -> Any:
        converted.append(value)
        return (before or int)(value)

    sqlite3.register_converter("INT", convert)
    try:
        _rows(connection, "select rootpage from sqlite_master limit 1")
    finally:
        del sqlite3.converters["INT"]
        if before:
            sqlite3.register_converter("INT", before)
    return found | (sqlite3.PARSE_DECLTYPES if converted else 0)
