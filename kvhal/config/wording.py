"""How messages quote text from outside, without a password and without control characters."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping

_HIDDEN = "(not shown: it may hold a password)"
_SECRET_KEY = re.compile("password|username|url|extra_config|adapter|metadata_server|master_server", re.I)


def shown(value: object, key: str = "") -> str:
    """A URL may be given for the wrong key, or as part of a mistyped one; a map may hold anything."""
    if isinstance(value, Mapping | list | tuple):
        return "a map" if isinstance(value, Mapping) else "a list"
    if _SECRET_KEY.search(key) or re.search(r"(?<!file)://|@|\{", repr(value)):
        return _HIDDEN
    return reprlib.repr(value)


def named(key: object) -> str:
    """A key that is more than a name may be a whole line that lacks its space, with the value in it."""
    name = re.split(r"[^\w.-]", str(key)[:80])[0]
    return name if name == str(key) else f"{name}..."


def printable(text: object) -> str:
    """Control characters become escapes."""
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in str(text))


def one_line(text: str) -> str:
    """Control characters become spaces. For text from a server, a driver or a file."""
    return "".join(sign if sign.isprintable() else " " for sign in text)


def nearest(key: object, names: Iterable[str], likeness: float = 0.6) -> str | None:
    by_lower_case = {name.lower(): name for name in names}
    found = difflib.get_close_matches(str(key)[:100].lower(), by_lower_case, n=1, cutoff=likeness)
    return by_lower_case[found[0]] if found else None
