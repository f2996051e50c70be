"""A SQLite database with the columns of Cyborg 17's, and rows such as its drivers leave."""

import json
import sqlite3
import uuid
from contextlib import closing
from types import SimpleNamespace

from tests.support.api import new_uuid

COLUMNS = {
    "device_profiles": "name VARCHAR(255), profile_json TEXT, description TEXT",
    "devices": """type VARCHAR(6), vendor VARCHAR(255), model VARCHAR(255), std_board_info TEXT,
        vendor_board_info TEXT, hostname VARCHAR(255), status VARCHAR(11),
        device_state VARCHAR(16)""",
    "controlpath_ids": "device_id INTEGER, cpid_type VARCHAR(3), cpid_info VARCHAR(255)",
    "deployables": """parent_id INTEGER, root_id INTEGER, name VARCHAR(255),
        num_accelerators INTEGER, device_id INTEGER, rp_uuid VARCHAR(36),
        driver_name VARCHAR(100), bitstream_id VARCHAR(36)""",
    "attributes": "deployable_id INTEGER, key TEXT, value TEXT",
    "attach_handles": """deployable_id INTEGER, cpid_id INTEGER, in_use BOOLEAN,
        attach_type VARCHAR(8), attach_info VARCHAR(255)""",
    "extended_accelerator_requests": """project_id VARCHAR(255), state VARCHAR(11),
        device_profile_id INTEGER, device_profile_group_id INTEGER, hostname VARCHAR(255),
        device_rp_uuid VARCHAR(36), instance_uuid VARCHAR(36), attach_handle_id INTEGER,
        substate VARCHAR(7), deployable_id INTEGER""",
}
COMMON = "id INTEGER PRIMARY KEY, uuid VARCHAR(36), created_at DATETIME, updated_at DATETIME"


def pci(address):
    parts = address.replace(".", ":").split(":")
    return dict(zip(("domain", "bus", "device", "function"), parts, strict=True))


class Cyborg:
    """Each method adds rows, and returns the main one."""

    def __init__(self, path):
        self.path, self.url = path, f"sqlite:///{path}"
        for table, columns in COLUMNS.items():
            self.execute(f"CREATE TABLE {table} ({COMMON}, {columns})")

    def execute(self, statement, *values):
        with closing(sqlite3.connect(self.path)) as connection, connection:
            connection.execute("PRAGMA synchronous = OFF")
            return connection.execute(statement, values).lastrowid

    def add(self, table, **values):
        row = {"uuid": new_uuid(), "created_at": "2025-03-04 05:06:07", **values}
        marks = ", ".join("?" * len(row))
        statement = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks})"
        return SimpleNamespace(id=self.execute(statement, *row.values()), **row)

    def profile(self, *groups, name=None, description=None):
        return self.add(
            "device_profiles",
            name=name or f"old-{new_uuid()[:8]}",
            profile_json=json.dumps({"groups": groups}),
            description=description,
        )

    def deployable(self, address, kind, driver, *, host="one", name=None, status="enabled"):
        """The only one of a new device."""
        described = {"type": kind, "vendor": "0xABCD", "model": "old", "status": status}
        device = self.add("devices", hostname=host, **described)
        control = {"cpid_type": "PCI", "cpid_info": json.dumps(pci(address))}
        path = self.add("controlpath_ids", device_id=device.id, **control)
        name = f"{host}_{name or address}"
        row = self.add(
            "deployables",
            name=name,
            num_accelerators=1,
            device_id=device.id,
            rp_uuid=str(uuid.uuid3(uuid.NAMESPACE_DNS, name)),
            driver_name=driver,
        )
        row.device, row.cpid_id, row.address = device, path.id, address
        row.rc = "VGPU" if kind == "GPU" else kind
        self.attribute(row, "rc", row.rc)
        return row

    def gpu(self, address, **options):
        return self.deployable(address, "GPU", "NVIDIA", **options)

    def fpga(self, address, vf, **options):
        return self.deployable(address, "FPGA", "intel", name=vf, **options)

    def fake(self, **options):
        return self.deployable("0000:0c:00.0", "FPGA", "fake", name="FakeDevice", **options)

    def attribute(self, deployable, key, value):
        return self.add("attributes", deployable_id=deployable.id, key=key, value=value)

    def handle(self, deployable, kind, address, in_use=True, **more):
        info = {**pci(address), **more}
        row = self.add(
            "attach_handles",
            deployable_id=deployable.id,
            cpid_id=deployable.cpid_id,
            in_use=in_use,
            attach_type=kind,
            attach_info=json.dumps(info),
        )
        row.deployable, row.info = deployable, info
        return row

    def mdev(self, gpu, kind, in_use=True):
        return self.handle(gpu, "MDEV", gpu.address, in_use, asked_type=kind, vgpu_mark=f"{kind}_0")

    def arq(self, handle=None, profile=None, **columns):
        """Bound to a new instance if it has a handle."""
        resource_class = handle.deployable.rc if handle else "FPGA"
        profile = profile or self.profile({f"resources:{resource_class}": "1"})
        row = {"state": "Initial", "substate": "Initial", "project_id": "tenant"}
        row |= {"device_profile_id": profile.id, "device_profile_group_id": 0}
        if handle:
            row |= {
                "state": "Bound",
                "hostname": handle.deployable.device.hostname,
                "device_rp_uuid": handle.deployable.rp_uuid,
                "instance_uuid": new_uuid(),
                "attach_handle_id": handle.id,
                "deployable_id": handle.deployable.id,
            }
        return self.add("extended_accelerator_requests", **row | columns)
