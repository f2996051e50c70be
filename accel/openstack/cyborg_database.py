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
    return _Reading(*_fetch(url)).estate


def _fetch(text: str) -> list[Rows]:
    """In one transaction that the database itself holds to reading."""
    url = _parse(text)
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


def _parse(text: str) -> sa.URL:
    """In a malformed URL any part may be the password, so none is repeated."""
    with suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(text)
        if "@" not in f"{url.host}{url.database}" or url.get_backend_name() == "sqlite":
            return url
    raise Invalid(
        "--from: this is not a database URL. Give Cyborg's [database] connection, "
        "with any @ in the password written as %40."
    )


class _Reading:
    def __init__(self, *tables: Rows) -> None:
        profiles, self._devices, paths, self._deployables, attributes, self._handles, arqs = tables
        self.estate = CyborgSnapshot()
        self._attributes = _grouped(attributes, "deployable_id")
        self._handles_of = _grouped(self._handles, "deployable_id")
        self._taken: dict[int, CyborgDeployable] = {}
        self._profiles = {row.id: made for row in profiles.values() if (made := self._profile(row))}
        self.estate.profiles += self._profiles.values()

        parts, control = _grouped(self._deployables, "device_id"), _grouped(paths, "device_id")
        for row in self._devices.values():
            self._device(row, parts[row.id], control[row.id])

        self._owners = _grouped(arqs, "attach_handle_id")
        self._bound: dict[object, list[Row]] = defaultdict(list)
        for row in self._handles.values():
            self._bound[_unit(row)] += self._bound_to(row)
        for row in arqs.values():
            self._arq(row)
        owned = {arq.handle.uuid for arq in self.estate.arqs if arq.handle}
        for row in self._handles.values():
            if (row.in_use or self._bound_to(row)) and row.uuid not in owned:
                self._ownerless(row)

    def _profile(self, row: Row) -> CyborgProfile | None:
        try:
            listed = json.loads(row.profile_json)["groups"]
            groups = [{key: str(value) for key, value in group.items()} for group in listed]
        except (ValueError, LookupError, TypeError, AttributeError):
            self.estate.problems.append(
                f"Device profile {row.name} is unreadable, and is left out."
            )
            return None
        try:
            parse_groups(groups)
        except Invalid as error:
            self.estate.problems.append(
                f"Device profile {row.name} serves no new requests until it is replaced: {error}"
            )
        description = getattr(row, "description", None)
        if description and len(description) > 255:
            self.estate.notes.append(
                f"The description of device profile {row.name} is cut to 255 characters."
            )
        return CyborgProfile(
            uuid=row.uuid,
            name=row.name,
            description=description and description[:255],
            groups=groups,
            created_at=row.created_at,
        )

    def _device(self, row: Row, parts: list[Row], control: list[Row]) -> None:
        fake = any(part.driver_name == "fake" for part in parts)
        address = "fake" if fake else _address(control[0].cpid_info) if control else None
        if address is None:
            self.estate.problems.append(f"Device {row.uuid} has no PCI address, and is left out.")
            return
        self._taken |= {part.id: self._deployable(part) for part in parts}
        device = CyborgDevice(
            uuid=row.uuid,
            hostname=row.hostname,
            address=address,
            type=row.type,
            vendor=row.vendor,
            model=row.model,
            enabled=getattr(row, "status", None) != "maintaining",
            deployables=[self._taken[part.id] for part in parts],
        )
        self.estate.devices.append(device)

    def _deployable(self, row: Row) -> CyborgDeployable:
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
        self.estate.notes += [
            f"Attribute {a.uuid} is left out: in accel, the key 'mode' chooses what is offered."
            for a in self._attributes[row.id]
            if a.key == "mode"
        ]
        # Cyborg gives a card one vGPU type, and its profiles count on that.
        mdevs = (_info(h.attach_info) for h in self._handles_of[row.id] if h.attach_type == MDEV)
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

    def _arq(self, row: Row) -> None:
        profile = self._profiles.get(row.device_profile_id)
        if profile is None or not 0 <= row.device_profile_group_id < len(profile.groups):
            self.estate.problems.append(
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
                self.estate.problems.append(
                    f"Request {row.uuid} names no instance, and is left out."
                )
                return
            arq = replace(
                arq, hostname=row.hostname, rp_uuid=row.device_rp_uuid, instance_uuid=instance
            )
            arq = self._with_handle(arq, row)
            if arq.handle and any(NEEDS_FUNCTION.match(key) for key in group):
                arq = replace(arq, handle=replace(arq.handle, restorable=False))
                self.estate.notes.append(
                    f"Cyborg programmed the region of instance {instance}. accel leaves it alone, "
                    "and cannot restore it after a reboot until the server has been shelved."
                )
        self.estate.arqs.append(arq)

    def _with_handle(self, arq: CyborgArq, row: Row) -> CyborgArq:
        held = self._handles.get(row.attach_handle_id)
        handle = held and self._handle(held)
        if row.state != ArqState.BOUND:
            fault = f"Cyborg left it {row.state}"
        elif held is None or handle is None:
            fault = "Cyborg has no usable attach handle for it"
        elif len(rivals := self._bound[_unit(held)]) > 1:
            fault = f"attach handle {held.uuid} has {len(rivals)} owners"
        elif not self._is_where(arq, held):
            fault = f"attach handle {held.uuid} is not on the host and provider that it names"
        else:
            return replace(arq, state=ArqState.BOUND, handle=handle)
        self.estate.problems.append(
            f"Request {arq.uuid} of instance {arq.instance_uuid} is imported as failed: {fault}."
        )
        return replace(arq, state=ArqState.BIND_FAILED, fault=fault)

    def _is_where(self, arq: CyborgArq, held: Row) -> bool:
        device = self._devices[self._deployables[held.deployable_id].device_id]
        on_provider = arq.rp_uuid == self._taken[held.deployable_id].rp_uuid
        return on_provider and same_host(arq.hostname or "", device.hostname)

    def _ownerless(self, row: Row) -> None:
        why = "has no single owner" if self._owners[row.id] else "is in use, and no request owns it"
        handle = self._handle(row)
        remedy = "It is left out."
        if handle:
            self.estate.ownerless.append(replace(handle, fault=f"in Cyborg's database it {why}"))
            remedy = (
                f"It stays reserved; once no guest uses it, run `accel release --van {row.uuid}`."
            )
        self.estate.problems.append(f"Attach handle {row.uuid} {why}. {remedy}")

    def _bound_to(self, handle: Row) -> list[Row]:
        return [arq for arq in self._owners[handle.id] if arq.state == ArqState.BOUND]

    def _handle(self, row: Row) -> CyborgHandle | None:
        info, deployable = _info(row.attach_info), self._taken.get(row.deployable_id)
        if deployable is None or not info.keys() >= set(PciAddress._fields):
            return None
        return CyborgHandle(
            uuid=row.uuid, rp_uuid=deployable.rp_uuid, handle=Handle(row.attach_type, info)
        )


def _grouped(rows: Rows, column: str) -> dict[int, list[Row]]:
    groups = defaultdict(list)
    for row in rows.values():
        groups[getattr(row, column)].append(row)
    return groups


def _unit(handle: Row) -> object:
    """An mdev is known by its handle's UUID, and a PCI function by its address."""
    if handle.attach_type == MDEV:
        return handle.uuid
    return handle.deployable_id, _address(handle.attach_info) or handle.uuid


def _info(text: str) -> dict[str, str]:
    try:
        return {key: str(value) for key, value in json.loads(text).items() if value is not None}
    except (ValueError, AttributeError):
        return {}


def _address(text: str) -> str | None:
    try:
        return str(PciAddress.of(_info(text)))
    except (ValueError, LookupError):
        return None
