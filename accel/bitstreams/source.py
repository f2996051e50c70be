"""Where bitstreams come from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Protocol

from accel.errors import Conflict
from accel.model.hardware import Image
from accel.model.profiles import ImageQuery


class Source(Protocol):
    def find(self, query: ImageQuery) -> tuple[Image, ...]:
        """The matching image for each interface. It raises if there is none."""

    def read(self, image: Image) -> Iterator[bytes]:
        """The file, in pieces. The caller checks the digest."""


def one_per_interface(query: ImageQuery, images: Iterable[Image]) -> tuple[Image, ...]:
    """Copies of one file count once. Different files for one interface are a guess."""
    builds: dict[str, dict[str, Image]] = defaultdict(dict)
    for image in images:
        builds[image.interface].setdefault(image.digest, image)
    for interface, rivals in builds.items():
        if len(rivals) > 1:
            ids = ", ".join(image.id for image in rivals.values())
            raise Conflict(
                f"{query} matches several bitstreams for interface {interface} ({ids}); "
                "name one with accel:bitstream_id."
            )
    return tuple(image for rivals in builds.values() for image in rivals.values())
