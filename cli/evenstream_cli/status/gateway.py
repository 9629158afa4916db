"""The operator's calls to a gateway."""

from dataclasses import dataclass

import httpx
from google.protobuf.json_format import ParseDict, ParseError

from evenstream.v1 import inference_pb2 as pb
from evenstream_cli.remote import call, not_a_gateway

_ANSWER_TIMEOUT_S = 10


@dataclass(frozen=True)
class Backend:
    address: str
    model: str | None
    ready: bool = False
    asleep: bool = False
    problem: str | None = None
    status: pb.GetStatusResponse | None = None
    loading: bool = False
    retiring: bool = False


def fetch_backends(client: httpx.Client) -> list[Backend]:
    reply = call(client, "GET", "/status", timeout=_ANSWER_TIMEOUT_S)
    try:
        return [
            Backend(
                entry["address"],
                entry["model"],
                entry["ready"],
                entry["asleep"],
                entry["problem"],
                entry["status"] and ParseDict(entry["status"], pb.GetStatusResponse(), ignore_unknown_fields=True),
                entry.get("loading", False),
                entry.get("retiring", False),
            )
            for entry in reply["backends"]
        ]
    except (LookupError, TypeError, ParseError):
        raise not_a_gateway(client) from None


def cancel_request(client: httpx.Client, request_id: str) -> None:
    call(client, "POST", "/cancel", json={"request_id": request_id}, timeout=_ANSWER_TIMEOUT_S)
