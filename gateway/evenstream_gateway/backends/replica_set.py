"""Replicas that come and go, each watched for as long as it is here."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from evenstream_gateway.backends.replica import Replica

logger = logging.getLogger(__name__)

_RESOLVE_EVERY_S = 2


class ReplicaSet:
    def __init__(self) -> None:
        self._watches: dict[Replica, asyncio.Task[None]] = {}

    def __iter__(self) -> Iterator[Replica]:
        return iter(list(self._watches))

    def add(self, replica: Replica) -> None:
        self._watches[replica] = asyncio.create_task(replica.watch())

    async def remove(self, replica: Replica) -> None:
        if watch := self._watches.pop(replica, None):
            watch.cancel()
            await asyncio.wait([watch])
            await replica.channel.close()

    async def close(self) -> None:
        await asyncio.gather(*map(self.remove, self))

    async def follow_names(self, targets: Sequence[str], connect: Callable[[str, str], Replica]) -> NoReturn:
        """Holds one replica for each address of each NAME:PORT. `connect` is given the address and the name."""
        while True:
            names = {address: name for target in targets for address, name in await _resolve(target)}
            for replica in self:
                if names.pop(replica.address, None) is None and not replica.ready:
                    await self.remove(replica)
            for address in sorted(names):
                self.add(connect(address, names[address]))
            await asyncio.sleep(_RESOLVE_EVERY_S)


async def _resolve(target: str) -> list[tuple[str, str]]:
    name, _, port = target.removeprefix("dns:///").rpartition(":")
    try:
        found = await asyncio.get_running_loop().getaddrinfo(name.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:  # Kubernetes has no record for a service with no pod.
        logger.debug("--backend-replicas %s has no address: %s", target, error)
        return []
    hosts = [str(address[0]) for *_, address in found]
    return [(f"[{host}]:{port}" if ":" in host else f"{host}:{port}", name) for host in hosts]
