"""Tells text that may hold a password or a signed query, which nothing may print or save."""

import os
import re

QUERY = r"(\?|%3F)[\w.-]+(=|%3D)"
FIELD = r"[&;][\w.-]+="  # of a query that has lost its question mark
HOST = r"(localhost|[\w-]+(\.[\w-]+)*\.[a-z]{2,}|\d+(\.\d+){3}|\[[\w:]+\]|[\w.-]+(?=:\d))(:\d+)?"
FLAGS = re.IGNORECASE | re.DOTALL

ADDRESS = re.compile(rf"\w:/.*([@?#]|{FIELD}|{QUERY})", FLAGS)
# Addresses with a slip in their scheme, or with none. Some are also the names of relative paths.
MISTYPED = re.compile(
    rf"""^[^/]*:.*@ | :[^/@]*@[^/]+/ | ^[^/]*@{HOST}/
    | ^\W*(https?\W | \w*\W?//).*([@?\#] | {FIELD}) | ^\W*{HOST}/.*([?\#]\w | {FIELD})""",
    FLAGS | re.VERBOSE,
)
LONGEST = 8192  # characters that are searched; servers take no longer address
HIDDEN = "is an address, and is not shown as it may hold credentials."
IF_LOCAL = "If it is a path on this machine, give it in full, from /."


def may_hold_credentials(value: object) -> bool:
    """Of a setting, or of any text or path within it."""
    if isinstance(value, dict | list | tuple):
        return any(map(may_hold_credentials, value.items() if isinstance(value, dict) else value))
    if not isinstance(value, str | os.PathLike):
        return False
    text = os.fspath(value)[:LONGEST]
    if ADDRESS.search(text):
        return True
    if re.search(QUERY, text, FLAGS):
        return not os.path.lexists(text)
    return bool(MISTYPED.search(text)) and not starts_here(text)


def starts_here(path: str) -> bool:
    """Whether it is absolute, or its first part exists."""
    first = path.partition("/")[0]
    return first == "~" or os.path.lexists(first) or bool(re.match("/[^/]", path))
