"""A blocking QMP client for one QEMU, on top of QEMU's own asynchronous library."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from accel.hypervisor.base import HypervisorError, UnknownGuest


class QmpCommandError(HypervisorError):
    """QEMU answered a command with an error."""

    def __init__(self, error_class: str, reason: str) -> None:
        super().__init__(f"QEMU refused: {reason.rstrip('.')}; fix that and try again.")
        self.error_class = error_class
        self.reason = reason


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
        """Connect for the length of the block. A socket serves one client, so others must wait."""
        monitor = cls(path, seconds)
        try:
            monitor._request(lambda: monitor._client.connect(str(path)))
            yield monitor
        finally:
            monitor._close()

    def call(self, command: str, arguments: Mapping[str, object] | None = None) -> Any:
        """Run a QMP command and return its result. Raise QmpCommandError if QEMU refuses."""
        return self._request(lambda: self._client.execute(command, arguments))

    def ask(self, command: str, **arguments: str) -> Any:
        """Run a QMP command. Return None if QEMU refuses, as for a device that has just gone."""
        try:
            return self.call(command, arguments)
        except QmpCommandError:
            return None

    def wait_for_deletion(self, path: str, seconds: int) -> bool:
        """Wait for the device's DEVICE_DELETED event, and return False if the time runs out.

        The event comes only once QEMU has closed the host's device. QEMU's exit counts too.
        """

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

    def _request(self, start: Callable[[], Awaitable[Any]]) -> Any:
        """Run one exchange with QEMU, turning a failure or a timeout into a HypervisorError."""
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
        """Run a coroutine on the monitor's thread. Raise TimeoutError after `seconds`."""

        async def bounded() -> Any:
            async with asyncio.timeout(seconds):
                return await start()

        return self._thread.submit(lambda: self._runner.run(bounded())).result()

    def _close(self) -> None:
        # `disconnect` raises again whatever ended the connection.
        with suppress(Exception):
            self._run(self._client.disconnect, self._seconds)
        self._thread.submit(self._runner.close).result()
        self._thread.shutdown()
