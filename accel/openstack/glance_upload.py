"""Puts a bitstream into Glance, as the person who runs the command."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import requests
from keystoneauth1 import adapter, exceptions

from accel.bitstreams.local_file import CheckedFile
from accel.errors import Conflict, Unavailable
from accel.openstack.glance import SIGNATURE
from accel.openstack.service import check_status

UPLOAD_TIMEOUT = 600  # Glance answers only when its store has everything.


@dataclass(frozen=True)
class _Body:
    """The body of an upload. It has a length, and can be sent again after a token has expired."""

    new: CheckedFile

    def __len__(self) -> int:
        return self.new.image.size

    def __iter__(self) -> Iterator[bytes]:
        return self.new.read_chunks("Uploading")


def upload(glance: adapter.Adapter, new: CheckedFile, *, public: bool) -> tuple[str, bool]:
    """Upload a bitstream. Return the image's id, and whether the image is new.

    If the project already has the same image, that only gets the properties.
    """
    image = new.image
    fields = {
        "accel:format": image.format,
        "accel:interface": image.interface,
        "accel:function_id": image.function_id,
        "accel:function_name": image.function_name,
        SIGNATURE: " ".join((new.signature or "").split()),
        "visibility": "public" if public else "",
    }
    fields = {name: value for name, value in fields.items() if value}
    if present := _find_same_image(glance, new):
        patch = [{"op": "add", "path": f"/{k}", "value": v} for k, v in fields.items()]
        kind = {"Content-Type": "application/openstack-images-v2.1-json-patch"}
        _call(glance, "PATCH", f"/v2/images/{present}", json=patch, headers=kind)
        return present, False

    # The id is chosen here, so that the image can be removed even if no reply comes.
    image_id = str(uuid.uuid4())
    path = f"/v2/images/{image_id}"
    fields |= {"id": image_id, "name": image.id, "disk_format": "raw", "container_format": "bare"}
    try:
        _call(glance, "POST", "/v2/images", json=fields)
        kind = {"Content-Type": "application/octet-stream"}
        options = {"headers": kind, "log": False, "timeout": UPLOAD_TIMEOUT}
        _call(glance, "PUT", f"{path}/file", data=_Body(new), **options)
        if _call(glance, "GET", path).json().get("os_hash_value") not in new.digests.values():
            raise Unavailable("Glance's checksum of the upload is not the file's SHA-2 digest.")
    except BaseException as error:
        try:
            _call(glance, "DELETE", path, 404)
        except Unavailable as second:
            raise Unavailable(f"{error} Image {image_id} may be left behind: {second}") from error
        raise
    return image_id, True


def _find_same_image(glance: adapter.Adapter, new: CheckedFile) -> str | None:
    """Return the id of the project's image with this name and content, or None.

    Raise Conflict if another has the name. Glance allows that, but a profile would be ambiguous.
    """
    params = {"name": new.image.id, "owner": glance.get_project_id(), "visibility": "all"}
    found = _call(glance, "GET", "/v2/images", params=params).json()["images"]
    for record in found:
        if record["status"] == "active" and record.get("os_hash_value") in new.digests.values():
            return str(record["id"])
    if found:
        raise Conflict(
            f"Your project has a different image named {new.image.id} ({found[0]['id']}, "
            f"{found[0]['status']}). Give another --name, or delete that image first."
        )
    return None


def _call(
    glance: adapter.Adapter, method: str, path: str, *accepted: int, **options: Any
) -> requests.Response:
    """Send a request to Glance. Raise Unavailable unless it succeeds or is `accepted`."""
    try:
        reply: requests.Response = glance.request(path, method, raise_exc=False, **options)
    except exceptions.ClientException as error:
        raise Unavailable(f"Glance is not available: {error}") from error
    return check_status(reply, "Glance", f"{method} {path}", accepted)
