"""A conversation with a gateway, over its chat completions route."""

import json
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from evenstream_cli.remote import refusal_in


class ChatError(Exception):
    """One turn failed. The conversation is as it was before the turn."""


@dataclass(frozen=True)
class Part:
    text: str
    is_reasoning: bool = False


class Conversation:
    def __init__(self, client: httpx.Client, options: dict[str, Any], system: str | None) -> None:
        self._client = client
        self._options = options
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, Any]] = []
        self.finish_reason: str | None = None

    def clear(self) -> None:
        self._turns.clear()

    def say(self, text: str, images: Sequence[str] = ()) -> Generator[Part, None, None]:
        """`images` are data URLs. Closing the generator hangs up, which stops the work, and keeps the answer so far."""
        parts = [*({"type": "image_url", "image_url": {"url": url}} for url in images), {"type": "text", "text": text}]
        question = {"role": "user", "content": parts if images else text}
        answer = ""
        try:
            for part in self._reply([*self._opening, *self._turns, question]):
                answer += "" if part.is_reasoning else part.text
                yield part
        except ChatError:
            answer = ""
            raise
        finally:
            if answer:
                self._turns += [question, {"role": "assistant", "content": answer}]

    def _reply(self, messages: list[dict[str, Any]]) -> Generator[Part, None, None]:
        self.finish_reason = None
        body = self._options | {"messages": messages, "stream": True}
        try:
            body["model"] = body.get("model") or self._first_model()
            with self._client.stream("POST", "/v1/chat/completions", json=body) as response:
                _raise_if_refused(response)
                for event in _events(response):
                    yield from self._parts(event)
        except httpx.ConnectError as error:
            raise ChatError(f"Cannot reach {self._client.base_url}: {error}. Is `evenstream serve` running?") from None
        except httpx.HTTPError as error:
            raise ChatError(f"The connection broke: {error}") from None
        except (ValueError, LookupError, TypeError):
            raise ChatError(f"{self._client.base_url} does not answer as a chat server does.") from None
        if self.finish_reason is None:
            raise ChatError("The reply was cut off.")

    def _first_model(self) -> str:
        response = self._client.get("/v1/models")
        _raise_if_refused(response)
        return next((str(model["id"]) for model in response.json()["data"]), "default")

    def _parts(self, event: dict[str, Any]) -> Generator[Part, None, None]:
        if "error" in event:
            raise ChatError(event["error"]["message"])
        for choice in event["choices"]:
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            if reasoning := choice["delta"].get("reasoning_content"):
                yield Part(reasoning, is_reasoning=True)
            if content := choice["delta"].get("content"):
                yield Part(content)


def _events(response: httpx.Response) -> Generator[dict[str, Any], None, None]:
    # Not `iter_lines`, which also splits at U+2028 and its kin. JSON carries those unescaped.
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) != b"[DONE]":
                yield json.loads(data)


def _raise_if_refused(response: httpx.Response) -> None:
    if refusal := refusal_in(response):
        raise ChatError(refusal)
