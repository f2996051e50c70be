"""Bitstreams in Glance."""

import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import requests

from accel.bitstreams import gbs
from accel.bitstreams.source import ALGORITHMS, one_per_interface, plain_id
from accel.errors import Forbidden, Invalid, NotFound, Unavailable
from accel.model.hardware import Image
from accel.model.profiles import ImageQuery
from accel.openstack.service import Service

SOURCE = "glance"
PAGE = 25
MAX_MATCHES = 100
HEADER_SIZE = gbs.PREFIX.size + gbs.MAX_METADATA
FILTERS = {
    "bitstream_name": "name",
    "function_id": "accel:function_id",
    "function_name": "accel:function_name",
}
Caller = Mapping[str, str] | None


class Glance:
    """Images are found with the caller's token, and later fetched with accel's own."""

    def __init__(self, service: Service, retries: int) -> None:
        self._service = service
        self._retries = retries

    def find(self, query: ImageQuery, caller: Caller = None) -> tuple[Image, ...]:
        if query.key == "bitstream_id":
            return (self._describe(self._record(query, caller), caller),)
        images: list[Image] = []
        unusable: list[str] = []
        for record in self._search(query, caller):
            try:
                images.append(self._describe(record, caller))
            except (Invalid, Forbidden) as error:
                unusable.append(f" {error}")
        if not images:
            raise NotFound(
                f"Glance has no image that you may use with {query}.{''.join(unusable[:5])}"
            )
        return one_per_interface(query, images)

    def read(self, image: Image) -> Iterator[bytes]:
        yield from self._download(image.id, None, {}, 1 << 20)

    def _record(self, query: ImageQuery, caller: Caller) -> dict[str, Any]:
        absent = NotFound(f"Glance has no image that you may use with {query}.")
        if not re.fullmatch(r"[0-9a-fA-F-]{32,36}", query.value):
            raise absent
        reply = self._get(f"/v2/images/{query.value.lower()}", caller, 403, 404)
        if not reply.ok:
            raise absent
        record: dict[str, Any] = self._service.json(reply)
        return record

    def _search(self, query: ImageQuery, caller: Caller) -> list[dict[str, Any]]:
        name = FILTERS[query.key]
        # Glance reads "in:a,b" in a name as a list, unless an operator comes first.
        value = f"eq:{query.value}" if name == "name" and ":" in query.value else query.value
        params = {name: value, "status": "active", "limit": str(PAGE)}
        records: list[dict[str, Any]] = []
        while len(records) <= MAX_MATCHES:
            page = self._service.json(self._get("/v2/images", caller, params=params))
            records += page["images"]
            if "next" not in page:
                return records
            params["marker"] = dict(parse_qsl(urlsplit(page["next"]).query))["marker"]
        raise Invalid(f"Over {MAX_MATCHES} images in Glance have {query}; use accel:bitstream_id.")

    def _describe(self, record: Mapping[str, Any], caller: Caller) -> Image:
        """Reading the header as the caller also proves their right to download it."""
        name, digest = record["id"], record.get("os_hash_value") or ""
        if record["status"] != "active":
            raise Invalid(f"Image {name} is {record['status']} in Glance, not active.")
        if ALGORITHMS.get(len(digest), "") != record.get("os_hash_algo"):
            raise Invalid(f"Image {name} has no SHA-2 checksum in Glance; upload it again.")
        head = b""
        wanted = {"Range": f"bytes=0-{max(min(HEADER_SIZE, record['size']), 1) - 1}"}
        for piece in self._download(name, caller, wanted, HEADER_SIZE) if record["size"] else ():
            head += piece
            if len(head) >= HEADER_SIZE:  # Not every store honours a range.
                break
        image = gbs.read_header(io.BytesIO(head), name, record["size"], digest)
        claimed = record.get("accel:function_id")
        if claimed and plain_id(claimed) != plain_id(image.function_id):
            raise Invalid(
                f"Image {name} has accel:function_id {claimed}, but holds {image.function_id}."
            )
        return replace(image, source=SOURCE, public=record["visibility"] == "public")

    def _download(
        self, name: str, caller: Caller, headers: dict[str, str], size: int
    ) -> Iterator[bytes]:
        # With logging on, keystoneauth would read the whole body.
        options = {"headers": headers, "stream": True, "log": False}
        with self._get(f"/v2/images/{name}/file", caller, 403, 404, **options) as reply:
            if not reply.ok:
                raise Forbidden(f"Glance does not allow image {name} to be downloaded.")
            try:
                yield from reply.iter_content(size)
            except requests.RequestException as error:
                raise Unavailable(f"Glance broke off image {name}: {error}") from error

    def _get(self, path: str, caller: Caller, *accepted: int, **options: Any) -> requests.Response:
        options |= {"connect_retries": self._retries, "status_code_retries": self._retries}
        return self._service.call("GET", path, *accepted, as_caller=caller, **options)
