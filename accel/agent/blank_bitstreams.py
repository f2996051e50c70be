"""The operator's blank and wiping bitstreams, which clean an FPGA region between owners.

A blank bitstream replaces a tenant's private one. A wiping bitstream is a blank that also
overwrites the card's memory.
"""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from oslo_config import cfg

from accel import files
from accel.bitstreams import formats
from accel.conf import loading
from accel.errors import Invalid
from accel.model.devices import fpga_interfaces, fpga_wiping
from accel.model.hardware import Deployable, Image, Wiping


class BlankBitstream(NamedTuple):
    """A blank or wiping bitstream, and the agent's own copy of its file."""

    image: Image
    file: Path
    wipes: bool
    """Its design overwrites the card's memory."""


@dataclass(frozen=True)
class BlankSettings:
    """How the operator wants regions cleaned."""

    by_interface: Mapping[str, BlankBitstream] = field(default_factory=dict)
    wiping_time: float = 0
    waived: bool = False
    """Regions may pass between projects without being wiped."""
    sleep: Callable[[float], None] = time.sleep
    """Lets a wiping bitstream run. Like a driver's call, it holds up only its own device."""

    def find(self, spec: Deployable) -> BlankBitstream | None:
        """Return the blank that a region can load, preferring one that wipes."""
        for blank in sorted(self.by_interface.values(), key=lambda each: not each.wipes):
            needed = blank.image.interface
            if any(fpga_interfaces.is_compatible(each.interface, needed) for each in spec.offers):
                return blank
        return None


def with_wiping(spec: Deployable, blanks: BlankSettings) -> Deployable:
    """Return an FPGA's description with `wiping` set to what the operator has chosen."""
    if not fpga_wiping.applies_to(spec):
        return spec
    if blanks.waived:
        return replace(spec, wiping=Wiping.WAIVED)
    blank = blanks.find(spec)
    return replace(spec, wiping=Wiping.IMAGE if blank and blank.wipes else Wiping.NONE)


def load_configured(conf: cfg.ConfigOpts, directory: Path) -> BlankSettings:
    """Copy the bitstreams that the options name to under `directory`, and return the settings.

    For one interface, a wiping bitstream takes the place of a blank one.
    """
    found: dict[str, BlankBitstream] = {}
    for option, name in (("blank_bitstreams", "blanks"), ("wiping_bitstreams", "wiping")):
        try:
            found |= copy_blanks(conf.agent[option], directory / name, wipes=name == "wiping")
        except Invalid as error:
            raise loading.bad_option(conf, "agent", option, str(error)) from error
    return BlankSettings(found, conf.agent.wiping_time, conf.agent.allow_unwiped_fpgas)


def copy_blanks(
    paths: Iterable[str], directory: Path, *, wipes: bool = False
) -> dict[str, BlankBitstream]:
    """Copy the files into `directory`, remove older copies, and return the blanks by interface.

    Cleaning must not depend on Glance, nor on a file that someone may replace meanwhile.
    """
    blanks: dict[str, BlankBitstream] = {}
    for path in map(Path, filter(None, paths)):
        try:
            with path.open("rb") as source:
                digest = hashlib.file_digest(source, "sha256").hexdigest()
                size = source.tell()
                source.seek(0)
                image = formats.read_header(source, path.stem, size, digest)
                # An agent must be able to start with a full disk.
                if not _has_digest(directory / digest, digest):
                    source.seek(0)
                    with files.atomic_write(directory / digest) as copy:
                        shutil.copyfileobj(source, copy)
        except OSError as error:
            raise Invalid(f"{path} cannot be copied: {error.strerror}") from error
        if image.interface in blanks:
            raise Invalid(f"{path} is the second blank for interface {image.interface}")
        blanks[image.interface] = BlankBitstream(image, directory / digest, wipes)
    for stale in set(directory.glob("*")) - {blank.file for blank in blanks.values()}:
        stale.unlink()
    return blanks


def _has_digest(path: Path, digest: str) -> bool:
    """Return whether the file can be read, and has this SHA-256."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == digest
    except OSError:
        return False
