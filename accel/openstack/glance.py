"""Bitstreams in Glance."""

import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import requests

from accel.bitstreams import formats, signatures
from accel.bitstreams.rules import Rules
from accel.bitstreams.source import (
    ALGORITHMS,
    CHUNK_SIZE,
    ListedBitstream,
    normalize_id,
    one_per_interface,
)
from accel.errors import Forbidden, Invalid, NotFound, Unavailable
from accel.model.hardware import Image
from accel.model.profiles import ImageQuery
from accel.openstack import glance_download
from accel.openstack.service import Service

SOURCE = "glance"
PAGE = 200
SEARCH_PAGE = 25
MAX_MATCHES = 100
# Glance refuses an upload with its own img_signature properties unless a key manager has the
# certificate, and that is a store which tenants fill.
SIGNATURE = "accel:signature"
IMAGE_ID = re.compile(r"[0-9a-fA-F-]{32,36}")
FILTERS = {
    "bitstream_name": "name",
    "function_id": "accel:function_id",
    "function_name": "accel:function_name",
}
Caller = Mapping[str, str] | None


class Glance:
    """Images are found with the caller's token, and later fetched with accel's own."""

    def __init__(self, service: Service, retries: int, rules: Rules) -> None:
        self._service = service
        self._retries = retries
        self._rules = rules

    def find(self, query: ImageQuery, caller: Caller = None) -> tuple[Image, ...]:
        """Return the matching bitstreams that the caller may use, one for each interface."""
        if query.key == "bitstream_id":
            return (self._to_image(self._get_record(query, caller), caller),)
        images: list[Image] = []
        unusable: list[Invalid | Forbidden] = []
        for record in self._search(query, caller):
            try:
                images.append(self._to_image(record, caller))
            except (Invalid, Forbidden) as error:
                unusable.append(error)
        if not images:
            kind = Invalid if any(isinstance(each, Invalid) for each in unusable) else NotFound
            why = "".join(f" {error}" for error in unusable[:5])
            raise kind(f"Glance has no image that you may use with {query}.{why}")
        return one_per_interface(query, images)

    def read(self, image: Image) -> Iterator[bytes]:
        """Download a bitstream with accel's own token, and yield it in chunks."""
        with self._download(image.id, None, {}) as reply:
            yield from glance_download.iter_chunks(reply, image.id, CHUNK_SIZE)

    def listing(self, after: str | None, caller: Caller) -> Iterator[ListedBitstream]:
        """Yield the bitstreams that the caller can see, in the order of their ids, after `after`.

        Only an accel: property tells a bitstream from a disk image without a download.
        """
        params = {"sort_key": "id", "sort_dir": "asc"}
        if after:
            if not (
                IMAGE_ID.fullmatch(after) and self._get(f"/v2/images/{after}", caller, 403, 404).ok
            ):
                raise Invalid(f"marker: {SOURCE}:{after} is not in this list.")
            params["marker"] = after
        for record in self._list_records(params, caller):
            if any(name.startswith("accel:") for name in record):
                item = ListedBitstream(SOURCE, record["id"], record["id"], record.get("name"))
                try:
                    item = replace(item, image=self._to_image(record, caller))
                except Invalid as error:
                    item = replace(item, fault=str(error))
                except Forbidden:
                    continue
                except Unavailable as error:
                    if error.__cause__:  # Glance is silent, and each image would cost a timeout.
                        raise
                    item = replace(item, fault=str(error))
                yield item

    def _get_record(self, query: ImageQuery, caller: Caller) -> dict[str, Any]:
        """Return Glance's record of the image with the query's id, or raise NotFound."""
        absent = NotFound(f"Glance has no image that you may use with {query}.")
        if not IMAGE_ID.fullmatch(query.value):
            raise absent
        reply = self._get(f"/v2/images/{query.value.lower()}", caller, 403, 404)
        if not reply.ok:
            raise absent
        record: dict[str, Any] = self._service.json(reply)
        if not _is_allowed(query, record):
            raise absent
        return record

    def _search(self, query: ImageQuery, caller: Caller) -> list[dict[str, Any]]:
        """Return the records of the active images that match a query by name or function."""
        name = FILTERS[query.key]
        # Glance reads "in:a,b" in a name as a list, unless an operator comes first.
        value = f"eq:{query.value}" if name == "name" and ":" in query.value else query.value
        spellings = dict.fromkeys(filter(None, (value, query.function_id())))
        active = {"status": "active", "limit": str(SEARCH_PAGE)}
        found = (
            r for each in spellings for r in self._list_records({name: each, **active}, caller)
        )
        records = list(islice((r for r in found if _is_allowed(query, r)), MAX_MATCHES + 1))
        if len(records) > MAX_MATCHES:
            raise Invalid(
                f"Over {MAX_MATCHES} images in Glance have {query}; use accel:bitstream_id."
            )
        return records

    def _list_records(self, filters: Mapping[str, str], caller: Caller) -> Iterator[dict[str, Any]]:
        """Yield the records of all the images that match Glance's filters, page by page."""
        params = {"limit": str(PAGE), **filters}
        while True:
            page = self._service.json(self._get("/v2/images", caller, params=params))
            yield from page["images"]
            if "next" not in page:
                return
            params["marker"] = dict(parse_qsl(urlsplit(page["next"]).query))["marker"]

    def _to_image(self, record: Mapping[str, Any], caller: Caller) -> Image:
        """Check an image's record, read its header, and return it as a bitstream.

        Reading the header as the caller also proves their right to download it.
        """
        name, digest = record["id"], record.get("os_hash_value") or ""
        if record["status"] != "active":
            raise Invalid(f"Image {name} is {record['status']} in Glance, not active.")
        if ALGORITHMS.get(len(digest), "") != record.get("os_hash_algo"):
            raise Invalid(f"Image {name} has no SHA-2 checksum in Glance; upload it again.")
        size = record["size"] or 0
        self._rules.check_size(name, size)
        remote = glance_download.RangedFile(partial(self._download, name, caller), size, name)
        with io.BufferedReader(remote, glance_download.BLOCK) as file:
            image = formats.read_header(file, name, size, digest)
        image = replace(
            image, signature=signatures.select_signature(record.get(SIGNATURE), name, digest)
        )
        self._rules.check_signature(image)
        claimed = record.get("accel:function_id")
        if claimed and normalize_id(claimed) != normalize_id(image.function_id):
            raise Invalid(
                f"Image {name} has accel:function_id {claimed!r}, but holds {image.function_id}."
            )
        return replace(image, source=SOURCE, public=record["visibility"] == "public")

    def _download(self, name: str, caller: Caller, headers: dict[str, str]) -> requests.Response:
        """Start a streaming download of an image's data, with these request headers."""
        # With logging on, keystoneauth would read the whole body.
        options = {"headers": headers, "stream": True, "log": False}
        accepted = (403, 404, *(glance_download.RANGE_REFUSED if headers else ()))
        reply = self._get(f"/v2/images/{name}/file", caller, *accepted, **options)
        if reply.status_code in (403, 404):
            reply.close()
            raise Forbidden(f"Glance does not allow image {name} to be downloaded.")
        return reply

    def _get(self, path: str, caller: Caller, *accepted: int, **options: Any) -> requests.Response:
        """Send a GET, with retries, as the caller if there is one."""
        options |= {"connect_retries": self._retries, "status_code_retries": self._retries}
        return self._service.call("GET", path, *accepted, as_caller=caller, **options)


def _is_allowed(query: ImageQuery, record: Mapping[str, Any]) -> bool:
    """Whether an image is public, or belongs to a project to which the query is confined."""
    projects = query.projects
    return projects is None or record["visibility"] == "public" or record.get("owner") in projects
