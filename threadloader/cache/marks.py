"""A number that changes with a remote object."""

import re
from collections.abc import Mapping
from typing import Any

# What fsspec's back ends call the details that change with an object.
_MARKS = re.compile("etag|md5|crc|sha|digest|generation|version|mtime|modif|updated|creat", re.I)
UNMARKED = 0


def mark_of(details: Mapping[str, Any]) -> int:
    marks = sorted((key, str(value)) for key, value in details.items() if _MARKS.search(key))
    return hash((details.get("size"), *marks)) if marks else UNMARKED
