"""Names an object by the way to it, such as `dataset.files['a']`, for messages."""

from typing import Any

# (name,) or (parent, format, key). Only the few that a message needs are ever formatted.
ObjectPath = tuple[Any, ...]


def format_path(path: ObjectPath) -> str:
    parts = []
    while len(path) > 1:
        path, pattern, key = path
        parts.append(pattern.format(key))
    return path[0] + "".join(reversed(parts))
