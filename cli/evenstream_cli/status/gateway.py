"""The operator's calls to a gateway."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import httpx
from google.protobuf.json_format import ParseDict, ParseError

from evenstream.errors import StartupError
from evenstream.v1 import inference_pb2 as pb
from evenstream_cli.remote import refusal_in
from evenstream_cli.terminal import harmless

_ANSWER_TIMEOUT_S = 10


@dataclass(frozen=True)
class Backend:
    address: str
    model: str | None
    ready: bool = False
    asleep: bool = False
    problem: str | None = None
    status: pb.GetStatusResponse | None = None


def fetch_backends(client: httpx.Client) -> list[Backend]:
    with _explaining_failures(client):
        response = client.get("/status", timeout=_ANSWER_TIMEOUT_S)
        _raise_if_refused(response)
        return [
            Backend(
                entry["address"],
                entry["model"],
                entry["ready"],
                entry["asleep"],
                entry["problem"],
                entry["status"] and ParseDict(entry["status"], pb.GetStatusResponse(), ignore_unknown_fields=True),
            )
            for entry in response.json()["backends"]
        ]


def cancel_request(client: httpx.Client, request_id: str) -> None:
    with _explaining_failures(client):
        _raise_if_refused(client.post("/cancel", json={"request_id": request_id}, timeout=_ANSWER_TIMEOUT_S))


def _raise_if_refused(response: httpx.Response) -> None:
    if refusal := refusal_in(response):
        raise StartupError(harmless(refusal))


@contextlib.contextmanager
def _explaining_failures(client: httpx.Client) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise StartupError(f"Cannot reach {client.base_url}: {error}. Is `evenstream serve` running?") from None
    except (ValueError, LookupError, TypeError, ParseError):
        raise StartupError(f"{client.base_url} does not answer as an Evenstream gateway does.") from None
