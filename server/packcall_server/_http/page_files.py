"""The page's own files, which anyone may fetch."""

from __future__ import annotations

import functools
from importlib import resources

from packcall_server._http.request import HttpRequest

_FOLDER = resources.files(__package__) / "page"
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = [
    (b"cache-control", b"no-cache"),
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
]


async def _send(name: str, http: HttpRequest) -> None:
    media_type = _MEDIA_TYPES[name.rpartition(".")[2]]
    await http.reply(200, f"{media_type}; charset=utf-8", (_FOLDER / name).read_bytes(), _HEADERS)


HANDLERS = {
    "/" if file.name == "index.html" else f"/page/{file.name}": functools.partial(_send, file.name)
    for file in _FOLDER.iterdir()
    if file.name.rpartition(".")[2] in _MEDIA_TYPES
}
