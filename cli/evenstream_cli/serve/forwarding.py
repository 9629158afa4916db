"""Keeps a model's public port when its backend cannot have it, because its predecessor held it at the start."""

import asyncio
import contextlib
import socket

LOOPBACK = "127.0.0.1"
_PIECE_BYTES = 64 * 1024


def spare_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


async def forward(listener: socket.socket, port: int) -> asyncio.Server:
    """Passes bytes on untouched, so TLS and keys are still the backend's to check."""

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            from_backend, to_backend = await asyncio.open_connection(LOOPBACK, port)
            await asyncio.gather(_copy(reader, to_backend), _copy(from_backend, writer))

    return await asyncio.start_server(connect, sock=listener)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while (piece := await reader.read(_PIECE_BYTES)) and not writer.is_closing():
            writer.write(piece)
            await writer.drain()
