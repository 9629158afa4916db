"""OpenAI's error object."""

from typing import Any

from typing_extensions import TypedDict

from evenstream.errors import EvenstreamError
from evenstream_gateway.http.errors import status_of

_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(TypedDict):
    error: Error


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorReply, "description": "The request is refused. `param` names the field at fault."},
    "5XX": {"model": ErrorReply, "description": "The request is good, and may be sent again."},
}


def error_body(error: EvenstreamError) -> ErrorReply:
    status = status_of(error)
    kind = _TYPE_BY_STATUS.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": error.code}}
