"""`/docs`: Swagger UI, with nothing from another host. Its files hold no data, so they need no key."""

from importlib.resources import files

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from evenstream_gateway.http.exchange import Exchange

router = APIRouter()

_OWN, _SWAGGER = files(__package__) / "static" / "docs", files("fastapi_offline") / "static"
FILES = {
    "/docs": (_OWN / "index.html", "text/html"),
    "/docs/main.js": (_OWN / "main.js", "text/javascript"),
    "/docs/swagger-ui-bundle.js": (_SWAGGER / "swagger-ui-bundle.js", "text/javascript"),
    "/docs/swagger-ui.css": (_SWAGGER / "swagger-ui.css", "text/css"),
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "cache-control": "no-cache",
}


def _send_file(request: Request) -> Response:
    """Not a coroutine, so that the disk is read off the event loop."""
    if Exchange.of(request.scope).path.endswith("/docs/"):  # The page's relative URLs would miss.
        return RedirectResponse("../docs")
    file, media_type = FILES[request.scope["path"]]
    return Response(file.read_bytes(), media_type=media_type, headers=_HEADERS)


for path in FILES:
    router.add_api_route(path, _send_file, methods=["GET", "HEAD"], include_in_schema=False)
