"""Remembers the machine's previous boot, by which a clone is still known after a reboot."""

from contextlib import suppress
from pathlib import Path

from oslo_log import log

from accel import files

LOG = log.getLogger(__name__)


def record_boot(path: Path, boot_id: str) -> str | None:
    """Record this boot's id in the file, and return the previous boot's, if that is known."""
    earlier: list[str] = []
    with suppress(OSError, UnicodeError):
        earlier = path.read_text().split()
    previous = next((each for each in earlier if each != boot_id), None)
    if earlier[:1] != [boot_id]:
        try:
            with files.atomic_write(path) as file:
                file.write(f"{boot_id}\n{previous or ''}\n".encode())
        except OSError as error:  # A full disk must not keep the agent from starting.
            LOG.warning("Cannot record the boot id: %s", error)
    return previous
