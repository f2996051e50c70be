"""Reads Cyborg's database, and says where it contradicts itself."""

import json
import re
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from accel.errors import Invalid
from accel.model.cyborg_records import (
    CyborgArq,
    CyborgAttribute,
    CyborgDeployable,
    CyborgDevice,
    CyborgHandle,
    CyborgProfile,
    CyborgSnapshot,
)
from accel.model.handles import MDEV, Handle, PciAddress
from accel.model.hostnames import same_host
from accel.model.profiles import parse_groups
from accel.model.states import ArqState

TABLES = (
    "device_profiles",
    "devices",
    "controlpath_ids",
    "deployables",
    "attributes",
    "attach_handles",
    "extended_accelerator_requests",
)
NEEDS_FUNCTION = re.compile(r"accel:(bitstream|function)_|trait:CUSTOM_FPGA_FUNCTION_ID_")
DRIVERS_KEY = re.compile(r"rc|traits?[0-9]+")
Row = sa.Row[Any]
Rows = dict[int, Row]


def read_snapshot(url: str) -> CyborgSnapshot:
    """Read Cyborg's database at this URL, and return what can be imported from it."""
    return _SnapshotBuilder(*_read_tables(url)).snapshot


def _read_tables(text: str) -> list[Rows]:
    """Return the rows of each of `TABLES`, by id, read in one read-only transaction."""
    url = _parse_url(text)
    try:
        sqlite = url.get_backend_name() == "sqlite"
        if sqlite and not Path(url.database or "").is_file():
            raise Invalid(f"--from: {url.database} does not exist.")
        with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
            connection.exec_driver_sql(
                "PRAGMA query_only = ON" if sqlite else "SET TRANSACTION READ ONLY"
            )
            if absent := set(TABLES) - set(sa.inspect(connection).get_table_names()):
                raise Invalid(
                    f"--from: this is not Cyborg's database; it has no table {min(absent)}."
                )
            tables = (sa.Table(name, sa.MetaData(), autoload_with=connection) for name in TABLES)
            return [
                {r.id: r for r in connection.execute(t.select().order_by(t.c.id))} for t in tables
            ]
    except (sa.exc.SQLAlchemyError, ImportError, TypeError, ValueError) as error:
        cause = " ".join(str(getattr(error, "orig", error)).split())
        raise Invalid(f"--from: Cyborg's database cannot be read: {cause}") from error


def _parse_url(text: str) -> sa.URL:
    """Parse a database URL. The error quotes none of it, as any part may be the password."""
    with suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(text)
        if "@" not in f"{url.host}{url.database}" or url.get_backend_name() == "sqlite":
            return url
    raise Invalid(
        "--from: this is not a database URL. Give Cyborg's [database] connection, "
        "with any @ in the password written as %40."
    )


class _SnapshotBuilder:
    """Turns Cyborg's rows into a snapshot, and notes the problems in them."""

    def __init__(self, *tables: Rows) -> None:
        profiles, self._devices, paths, self._deployables, attributes, self._handles, arqs = tables
        self.snapshot = CyborgSnapshot()
        self._attributes = _group_by(attributes, "deployable_id")
        self._handles_of = _group_by(self._handles, "deployable_id")
        self._converted: dict[int, CyborgDeployable] = {}
        self._profiles = {
            row.id: made for row in profiles.values() if (made := self._convert_profile(row))
        }
        self.snapshot.profiles += self._profiles.values()

        parts, control = _group_by(self._deployables, "device_id"), _group_by(paths, "device_id")
        for row in self._devices.values():
            self._add_device(row, parts[row.id], control[row.id])

        self._owners = _group_by(arqs, "attach_handle_id")
        self._bound: dict[object, list[Row]] = defaultdict(list)
        for row in self._handles.values():
            self._bound[_unit_key(row)] += self._bound_requests(row)
        for row in arqs.values():
            self._add_arq(row)
        owned = {arq.handle.uuid for arq in self.snapshot.arqs if arq.handle}
        for row in self._handles.values():
            if (row.in_use or self._bound_requests(row)) and row.uuid not in owned:
                self._add_ownerless(row)

    def _convert_profile(self, row: Row) -> CyborgProfile | None:
        """Convert a device profile. Return None if it is unreadable."""
        try:
            listed = json.loads(row.profile_json)["groups"]
            groups = [{key: str(value) for key, value in group.items()} for group in listed]
        except (ValueError, LookupError, TypeError, AttributeError):
            self.snapshot.problems.append(
                f"Device profile {row.name} is unreadable, and is left out."
            )
            return None
        try:
            parse_groups(groups)
        except Invalid as error:
            self.snapshot.problems.append(
                f"Device profile {row.name} serves no new requests until it is replaced: {error}"
            )
        description = getattr(row, "description", None)
        if description and len(description) > 255:
            self.snapshot.notes.append(
                f"The description of device profile {row.name} is cut to 255 characters."
            )
        return CyborgProfile(
            uuid=row.uuid,
            name=row.name,
            description=description and description[:255],
            groups=groups,
            created_at=row.created_at,
        )

    def _add_device(self, row: Row, parts: list[Row], control: list[Row]) -> None:
        """Add a device with its deployables (`parts`). `control` are its control path ids."""
        if any(part.driver_name == "fake" for part in parts):
            address: str | None = "fake"
        else:
            address = _parse_address(control[0].cpid_info) if control else None
        if address is None:
            self.snapshot.problems.append(f"Device {row.uuid} has no PCI address, and is left out.")
            return
        self._converted |= {part.id: self._convert_deployable(part) for part in parts}
        device = CyborgDevice(
            uuid=row.uuid,
            hostname=row.hostname,
            address=address,
            type=row.type,
            vendor=row.vendor,
            model=row.model,
            enabled=getattr(row, "status", None) != "maintaining",
            deployables=[self._converted[part.id] for part in parts],
        )
        self.snapshot.devices.append(device)

    def _convert_deployable(self, row: Row) -> CyborgDeployable:
        """Convert a deployable and its attributes, and pin it to its vGPU type if it has one."""
        attributes = [
            CyborgAttribute(
                uuid=a.uuid,
                key=a.key,
                value=a.value,
                from_driver=bool(DRIVERS_KEY.fullmatch(a.key)),
            )
            for a in self._attributes[row.id]
            if a.key != "mode"
        ]
        self.snapshot.notes += [
            f"Attribute {a.uuid} is left out: in accel, the key 'mode' chooses what is offered."
            for a in self._attributes[row.id]
            if a.key == "mode"
        ]
        # Cyborg gives a card one vGPU type, and its profiles count on that.
        mdevs = (
            _parse_info(h.attach_info) for h in self._handles_of[row.id] if h.attach_type == MDEV
        )
        if kind := next((info["asked_type"] for info in mdevs if "asked_type" in info), None):
            pin = CyborgAttribute(uuid=str(uuid.uuid4()), key="mode", value=kind, from_driver=False)
            attributes.append(pin)
        return CyborgDeployable(
            uuid=row.uuid,
            name=row.name,
            rp_uuid=row.rp_uuid or str(uuid.uuid3(uuid.NAMESPACE_DNS, row.name)),
            attributes=attributes,
            function_traits=[a.value for a in attributes if "_FPGA_FUNCTION_ID_" in a.value],
        )

    def _add_arq(self, row: Row) -> None:
        """Add an accelerator request, or a problem that says why it is left out."""
        profile = self._profiles.get(row.device_profile_id)
        if profile is None or not 0 <= row.device_profile_group_id < len(profile.groups):
            self.snapshot.problems.append(
                f"Request {row.uuid} has no group in a profile, and is left out."
            )
            return
        group = profile.groups[row.device_profile_group_id]
        classes = [key.removeprefix("resources:") for key in group if key.startswith("resources:")]
        arq = CyborgArq(
            uuid=row.uuid,
            state=ArqState.UNBOUND if row.state == ArqState.UNBOUND else ArqState.INITIAL,
            profile_uuid=profile.uuid,
            group_id=row.device_profile_group_id,
            resource_class=classes[0] if classes else "",
            project_id=row.project_id,
            created_at=row.created_at,
        )
        if row.state not in (ArqState.INITIAL, ArqState.UNBOUND):
            try:
                instance = str(uuid.UUID(row.instance_uuid))
            except (ValueError, TypeError):
                self.snapshot.problems.append(
                    f"Request {row.uuid} names no instance, and is left out."
                )
                return
            arq = replace(
                arq, hostname=row.hostname, rp_uuid=row.device_rp_uuid, instance_uuid=instance
            )
            arq = self._with_handle(arq, row)
            if arq.handle and any(NEEDS_FUNCTION.match(key) for key in group):
                arq = replace(arq, handle=replace(arq.handle, restorable=False))
                self.snapshot.notes.append(
                    f"Cyborg programmed the region of instance {instance}. accel leaves it alone, "
                    "and cannot restore it after a reboot until the server has been shelved."
                )
        self.snapshot.arqs.append(arq)

    def _with_handle(self, arq: CyborgArq, row: Row) -> CyborgArq:
        """Return the request as bound to its attach handle, or as failed if that is in doubt."""
        held = self._handles.get(row.attach_handle_id)
        handle = held and self._convert_handle(held)
        if row.state != ArqState.BOUND:
            fault = f"Cyborg left it {row.state}"
        elif held is None or handle is None:
            fault = "Cyborg has no usable attach handle for it"
        elif len(owners := self._bound[_unit_key(held)]) > 1:
            fault = f"attach handle {held.uuid} has {len(owners)} owners"
        elif not self._is_on_named_provider(arq, held):
            fault = f"attach handle {held.uuid} is not on the host and provider that it names"
        else:
            return replace(arq, state=ArqState.BOUND, handle=handle)
        self.snapshot.problems.append(
            f"Request {arq.uuid} of instance {arq.instance_uuid} is imported as failed: {fault}."
        )
        return replace(arq, state=ArqState.BIND_FAILED, fault=fault)

    def _is_on_named_provider(self, arq: CyborgArq, held: Row) -> bool:
        """Whether an attach handle is on the host and provider that the request names."""
        device = self._devices[self._deployables[held.deployable_id].device_id]
        on_provider = arq.rp_uuid == self._converted[held.deployable_id].rp_uuid
        return on_provider and same_host(arq.hostname or "", device.hostname)

    def _add_ownerless(self, row: Row) -> None:
        """Add an attach handle that is in use, but that no single request owns."""
        why = "has no single owner" if self._owners[row.id] else "is in use, and no request owns it"
        handle = self._convert_handle(row)
        remedy = "It is left out."
        if handle:
            self.snapshot.ownerless.append(replace(handle, fault=f"in Cyborg's database it {why}"))
            remedy = (
                f"It stays reserved; once no guest uses it, run `accel release --van {row.uuid}`."
            )
        self.snapshot.problems.append(f"Attach handle {row.uuid} {why}. {remedy}")

    def _bound_requests(self, handle: Row) -> list[Row]:
        """Return the bound requests that name this attach handle."""
        return [arq for arq in self._owners[handle.id] if arq.state == ArqState.BOUND]

    def _convert_handle(self, row: Row) -> CyborgHandle | None:
        """Convert an attach handle. Return None if it lacks a deployable or a PCI address."""
        info, deployable = _parse_info(row.attach_info), self._converted.get(row.deployable_id)
        if deployable is None or not info.keys() >= set(PciAddress._fields):
            return None
        return CyborgHandle(
            uuid=row.uuid, rp_uuid=deployable.rp_uuid, handle=Handle(row.attach_type, info)
        )


def _group_by(rows: Rows, column: str) -> dict[int, list[Row]]:
    groups = defaultdict(list)
    for row in rows.values():
        groups[getattr(row, column)].append(row)
    return groups


def _unit_key(handle: Row) -> object:
    """Return what identifies a handle's unit: an mdev's UUID, or a PCI function's address."""
    if handle.attach_type == MDEV:
        return handle.uuid
    return handle.deployable_id, _parse_address(handle.attach_info) or handle.uuid


def _parse_info(text: str) -> dict[str, str]:
    """Parse a JSON object from Cyborg's database into strings. A malformed one gives nothing."""
    try:
        return {key: str(value) for key, value in json.loads(text).items() if value is not None}
    except (ValueError, AttributeError):
        return {}


def _parse_address(text: str) -> str | None:
    """Return the PCI address in a JSON object from Cyborg's database, or None."""
    try:
        return str(PciAddress.of(_parse_info(text)))
    except (ValueError, LookupError):
        return None
