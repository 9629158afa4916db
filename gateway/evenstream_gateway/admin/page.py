"""Serves the live page's files. They hold no data, so they need no key."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response

from evenstream_gateway.admin import cancel

# Not `mimetypes`, which follows the machine's own tables: a browser refuses a module of the wrong type.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
router = APIRouter(routes=cancel.router.routes)

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no Trusted Types policy allowed, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # Or an upgrade could leave a browser with modules of two versions.
}


@dataclass(frozen=True)
class File:
    content: bytes
    media_type: str


FILES = {
    "/" if entry.name == "index.html" else f"/page/{entry.name}": File(entry.read_bytes(), media_type)
    for entry in files(__package__).joinpath("static").iterdir()
    if (media_type := _MEDIA_TYPES.get(PurePath(entry.name).suffix))
}


async def _send_file(request: Request) -> Response:
    file = FILES[request.scope["path"]]
    return Response(file.content, media_type=file.media_type, headers=_HEADERS)


for path in FILES:
    router.add_api_route(path, _send_file, methods=["GET", "HEAD"], include_in_schema=False)
