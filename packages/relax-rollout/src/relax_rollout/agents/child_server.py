"""A server that the run starts, and talks to in lines over its standard input and output."""

import asyncio
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Self

from relax_rollout.limits import MAX_SERVER_REPLY_BYTES
from relax_rollout.rewards.process_group import ProcessGroup, describe_exit

_LOG_TAIL_BYTES = 600
_POLL_SECONDS = 0.02


class ChildServer:
    """It cannot outlive this process. Its standard error is kept, to explain a failure."""

    def __init__(
        self, process: ProcessGroup, log: IO[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process, self._log, self._reader, self._writer = process, log, reader, writer
        self._ending: str | None = None

    @classmethod
    async def start(cls, argv: Sequence[str], variables: Mapping[str, str], folder: Path | None = None) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours, limit=MAX_SERVER_REPLY_BYTES)
            log = TemporaryFile("a+b")  # noqa: SIM115  `stop` closes it.
            try:
                process = ProcessGroup(argv, cwd=folder, env=variables, stdin=theirs, stdout=theirs, stderr=log)
            except BaseException:
                writer.close()
                log.close()
                raise
        return cls(process, log, reader, writer)

    def send(self, line: str) -> None:
        if not self._writer.is_closing():
            self._writer.write(f"{line}\n".encode(errors="replace"))

    async def receive(self) -> bytes:
        """The next line, or nothing once the server has ended or sent one that is too long."""
        try:
            return await self._reader.readline()
        except (ConnectionError, ValueError):
            return b""

    async def stop(self, grace_seconds: float) -> str:
        """Close its input, give it time to clean up, and kill what is left. Returns a sentence on how it ended."""
        self._writer.close()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(grace_seconds):
                    while self._process.alive:
                        await asyncio.sleep(_POLL_SECONDS)
        finally:
            if self._ending is None:
                with self._log:
                    self._ending = f"It ended with {describe_exit(self._process.kill())}. {log_tail(self._log)}"
        return self._ending


def log_tail(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, 2) - _LOG_TAIL_BYTES))
    text = " ".join(log.read().decode(errors="replace").split())
    return f"Its last output: {text}" if text else "It printed nothing."
