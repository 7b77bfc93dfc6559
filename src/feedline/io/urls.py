"""Paths and URLs as text: what may be shown of them, and the names in them."""

import re
import unicodedata
import urllib.parse

_USER = re.compile(r"://[^/\s]*@")
# Outside HTTP a question mark may also be a wildcard.
_QUERY = re.compile(r"\?[\w-]+=[^*]*$")


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def query(path: str) -> str:
    """A URL's query with its question mark, or nothing."""
    if is_http(path):
        return "".join(_USER.sub("://", path, count=1).partition("?")[1:])
    return found[0] if "://" in path and (found := _QUERY.search(path)) else ""


def shown(path: str) -> str:
    """`path` for use in messages, without a URL's password or signature."""
    return _USER.sub("://", path.removesuffix(query(path)), count=1) if "://" in path else path


def without_secrets(message: str) -> str:
    """A library's message without queries and passwords, however it has quoted them."""
    return _USER.sub("://", re.sub(r"\?\S*[^\s'\"),]", "", message))


def plain(path: str) -> str:
    """`shown(path)` with the names that the files have on the server's own disk."""
    return urllib.parse.unquote(shown(path)) if is_http(path) else shown(path)


def normal(name: str) -> str:
    """`name` in NFC form. macOS stores accents as separate characters, which sort differently."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)
