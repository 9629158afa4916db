"""Puts a conversation's images into its prompt.

An image goes through the template as a mark in its message's text. The rendered text is then split at the marks, and
the projector's tiles and tokens go in between, so no caller's text reaches the projector.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from evenstream import limits
from evenstream.errors import BadRequest
from evenstream_backend.cancellation import check_cancelled
from evenstream_backend.prompt.pictures import Picture, Unreadable
from evenstream_backend.request import Image, Message
from evenstream_backend.tokens import Media

_MARK = f"1{secrets.randbits(64):020}"
"""Digits, like `SEAL`. The image's number follows."""
_MARKS = re.compile(rf"{_MARK}(\d{{6}})")
_MAX_PROVEN = 4096
LEFT_OUT = "[An image was left out: this model cannot read it.]"

Chunk = list[int] | Media


class Projector(Protocol):
    def split(
        self, width: int, height: int, pixels: Callable[[], bytes], digest: bytes, *, low_detail: bool = False
    ) -> list[Chunk]:
        """A picture's tiles, and the model's own tokens around them. Only a later encode calls `pixels`.
        Raises ValueError for a shape that the model cannot read."""


@dataclass(frozen=True)
class MarkedImage:
    field: str
    picture: Picture
    chunks: list[Chunk]


class ImageReader:
    def __init__(self, projector: Projector | None) -> None:
        self._projector = projector
        self._proven: set[bytes] = set()

    def mark(self, messages: Sequence[Message]) -> tuple[tuple[Message, ...], list[MarkedImage]]:
        """The messages with their parts joined into `content`, and the images that the marks there stand for."""
        images: list[MarkedImage] = []

        def text_of(part: str | Image, field: str, *, is_result: bool) -> str:
            if isinstance(part, str):
                return part
            check_cancelled()
            try:
                if len(images) == limits.MAX_IMAGES:
                    raise _refusal(field, f"is past the limit of {limits.MAX_IMAGES} in one request. Send fewer.")
                image = self._read(part, field)
                if is_result:
                    self.prove(image)
            except BadRequest:
                # An agent cannot take a tool's result back, so a refusal would end its whole session.
                if is_result:
                    return LEFT_OUT
                raise
            images.append(image)
            return f"{_MARK}{len(images) - 1:06}"

        def joined(message: Message, field: str) -> Message:
            parts = enumerate(message.parts)
            texts = (text_of(part, f"{field}.parts[{at}]", is_result=message.role == "tool") for at, part in parts)
            return replace(message, content=message.content + "".join(texts), parts=()) if message.parts else message

        return tuple(joined(message, f"messages[{at}]") for at, message in enumerate(messages)), images

    def prove(self, image: MarkedImage) -> None:
        """Decodes the file, so that damage is a refusal now and not a failure later."""
        if image.picture.digest not in self._proven:
            check_cancelled()
            try:
                image.picture.pixels()
            except Unreadable as error:
                raise _refusal(image.field, str(error)) from error
            if len(self._proven) >= _MAX_PROVEN:
                self._proven.clear()
            self._proven.add(image.picture.digest)

    def _read(self, image: Image, field: str) -> MarkedImage:
        if self._projector is None:
            problem = f"{field} is an image, and this model reads only text."
            fix = "Leave it out, or serve a vision model with its projector (--mmproj)."
            raise BadRequest(f"{problem} {fix}", field=field, code="unsupported_parameter")
        try:
            picture = Picture.open(image.data, low_detail=image.low_detail)
        except Unreadable as error:
            raise _refusal(field, str(error)) from error
        shape = "is {} by {} pixels".format(*picture.size)
        try:
            chunks = self._projector.split(*picture.size, picture.pixels, picture.digest, low_detail=image.low_detail)
        except ValueError as error:
            raise _refusal(field, f"{shape}, a shape that this model cannot read. Crop or pad it.") from error
        if (num_tiles := sum(isinstance(chunk, Media) for chunk in chunks)) > limits.MAX_IMAGE_TILES:
            problem = f"{shape}, which makes {num_tiles} tiles; the limit is {limits.MAX_IMAGE_TILES}."
            raise _refusal(field, f"{problem} Crop it, or scale it down.")
        return MarkedImage(field, picture, chunks)


def split_at_marks(text: str, images: Sequence[MarkedImage]) -> Iterator[str | MarkedImage]:
    for index, part in enumerate(_MARKS.split(text)):
        yield images[int(part)] if index % 2 else part


def marked_in(text: str) -> set[int]:
    """The numbers of the images that `text` stands for."""
    return set(map(int, _MARKS.findall(text)))


def _refusal(field: str, reason: str) -> BadRequest:
    return BadRequest(f"The image in {field} {reason}", field=field, code="invalid_image")
