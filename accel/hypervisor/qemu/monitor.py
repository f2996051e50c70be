"""A blocking conversation with one QEMU, through QEMU's own asynchronous library."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from accel.hypervisor.base import HypervisorError, UnknownGuest


class QmpCommandError(HypervisorError):
    """QEMU answered a command with an error."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(f"QEMU refused: {reason.rstrip('.')}; mend that and try again.")
        self.kind, self.reason = kind, reason


class Monitor:
    def __init__(self, path: Path, seconds: int) -> None:
        try:
            from qemu import qmp
        except ImportError as error:
            raise HypervisorError(
                f"The QMP library cannot be loaded ({error}); install accel[qemu]."
            ) from error
        self._qmp, self._path, self._seconds = qmp, path, seconds
        self._client = qmp.QMPClient()
        # The caller's thread may be running an event loop of its own.
        self._thread = ThreadPoolExecutor(1)
        self._runner = asyncio.Runner()

    @classmethod
    @contextmanager
    def open(cls, path: Path, seconds: int) -> Iterator["Monitor"]:
        """QEMU serves one client on a socket, so this also keeps out other callers."""
        monitor = cls(path, seconds)
        try:
            monitor._answered(lambda: monitor._client.connect(str(path)))
            yield monitor
        finally:
            monitor._close()

    def call(self, command: str, arguments: Mapping[str, object] | None = None) -> Any:
        return self._answered(lambda: self._client.execute(command, arguments))

    def deleted(self, path: str, seconds: int) -> bool:
        """Wait for the event, which comes only once QEMU has closed the host's device."""

        async def watch() -> None:
            while self._client.runstate == self._qmp.Runstate.RUNNING:
                # The queue does not end when QEMU does.
                with suppress(TimeoutError):
                    event: Any = await asyncio.wait_for(self._client.events.get(), 0.5)
                    if event["event"] == "DEVICE_DELETED" and event["data"]["path"] == path:
                        return

        try:
            self._run(watch, seconds)
        except TimeoutError:
            return False
        return True

    def _answered(self, start: Callable[[], Awaitable[Any]]) -> Any:
        where = repr(str(self._path))
        try:
            return self._run(start, self._seconds)
        except self._qmp.ExecuteError as error:
            raise QmpCommandError(error.error_class, str(error)) from error
        except TimeoutError:
            raise HypervisorError(
                f"QEMU at {where} did not answer in {self._seconds} s. A QMP socket serves one "
                "client at a time: close the other, or give accel a -qmp socket of its own."
            ) from None
        except self._qmp.QMPError as error:
            cause = getattr(error, "exc", None)
            if isinstance(cause, FileNotFoundError | ConnectionRefusedError):
                raise UnknownGuest(
                    f"No QEMU listens at {where}; start it with -qmp unix:PATH,server=on,wait=off."
                ) from error
            raise HypervisorError(
                f"QMP at {where} failed: {error}; check that it is a running QEMU's QMP socket, "
                "and that this user may open it."
            ) from error

    def _run(self, start: Callable[[], Awaitable[Any]], seconds: int) -> Any:
        async def bounded() -> Any:
            async with asyncio.timeout(seconds):
                return await start()

        return self._thread.submit(lambda: self._runner.run(bounded())).result()

    def _close(self) -> None:
        # It raises again whatever ended the connection.
        with suppress(Exception):
            self._run(self._client.disconnect, self._seconds)
        self._thread.submit(self._runner.close).result()
        self._thread.shutdown()
