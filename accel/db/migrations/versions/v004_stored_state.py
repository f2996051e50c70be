"""Store what was derived from other rows or from wording, and give the indexes stable keys."""

import hashlib
import json
import uuid
from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

from accel.db.migrations.versions.v001_ledger import ID, NAME, OPTIONS, TIME, UUID, WORD
from accel.errors import BadConfiguration

revision = "004"
down_revision = "003"

JSON = sa.JSON(none_as_null=True)
BINDINGS = sa.table(
    "accel_bindings",
    *map(sa.column, ("uuid", "state", "instance_uuid", "profile_name", "hostname", "project_id")),
    *(sa.column(name, TIME) for name in ("created_at", "bound_at", "released_at")),
    *map(sa.column, ("units", "replaces")),
    sa.column("request", JSON),
)
ARQS = sa.table(
    "accel_arqs",
    *map(sa.column, ("binding_uuid", "state", "van_uuid", "profile_id")),
    sa.column("updated_at", TIME),
)
VANS = sa.table(
    "accel_vans",
    *map(sa.column, ("uuid", "arq_uuid", "instance_uuid", "project_id")),
    sa.column("by_nova", sa.Boolean),
    *(sa.column(name, TIME) for name in ("created_at", "updated_at")),
    sa.column("request", JSON),
)


def upgrade() -> None:
    # The first step drops this table, and MariaDB commits each change of the schema by itself.
    if not sa.inspect(op.get_bind()).has_table("accel_stock"):
        raise BadConfiguration(
            "An earlier upgrade to schema 004 was interrupted; "
            "restore the backup into an empty database, and upgrade again."
        )
    _replace_capacity_index()
    _rehash_offer_classes()
    _rename_nova_offer_index()
    _rename_pending_requests()
    _add_binding_columns()
    _fill_bindings()
    _add_released_bindings()
    _add_forgotten_vans()
    _add_flag("accel_devices", "name_clash", "fault", "another device already has a deployable")
    _add_flag("accel_hosts", "drained_for_clone", "drained", "a clone would obey its orders")


def _add_binding_columns() -> None:
    state = sa.Column("state", WORD, nullable=False, server_default="BindStarted")
    op.add_column("accel_bindings", state)
    op.add_column("accel_bindings", sa.Column("request", JSON))
    op.add_column("accel_bindings", sa.Column("bound_at", TIME))
    op.add_column("accel_bindings", sa.Column("released_at", TIME))
    op.create_index("ix_accel_bindings_released_at", "accel_bindings", ["released_at"])


def _fill_bindings() -> None:
    """Give each binding the state of its ARQs, and as much of its request as was stored."""
    connection = op.get_bind()
    profiles = sa.table("accel_profiles", sa.column("id"), sa.column("groups", JSON))
    groups = {row.id: row.groups for row in connection.execute(profiles.select())}
    with_vans = ARQS.outerjoin(VANS, VANS.c.uuid == ARQS.c.van_uuid)
    query = sa.select(ARQS, VANS.c.request).select_from(with_vans)
    arqs_of = defaultdict(list)
    for arq in connection.execute(query.where(ARQS.c.binding_uuid.is_not(None))):
        arqs_of[arq.binding_uuid].append(arq)

    changes = []
    for binding in connection.execute(BINDINGS.select()).all():
        arqs = arqs_of[binding.uuid]
        if not arqs:  # Two calls deleted its last ARQs at once, and each saw the other's.
            released = {"state": "Released", "released_at": binding.created_at, "replaces": None}
            op.execute(BINDINGS.update().where(BINDINGS.c.uuid == binding.uuid).values(released))
            continue
        states = {arq.state for arq in arqs}
        change = {"binding": binding.uuid, "bound_at": None}
        if len(arqs) < binding.units or "BindFailed" in states:
            change["state"] = "BindFailed"
        elif "BindStarted" in states:
            change["state"] = "BindStarted"
        else:
            change["state"] = "Bound"
            change["bound_at"] = max(arq.updated_at or binding.created_at for arq in arqs)
        asked = arqs[0].request or {}
        options = {k: asked[k] for k in ("offer", "scheduler", "handle_types") if asked.get(k)}
        change["request"] = {"groups": groups[arqs[0].profile_id], **options}
        changes.append(change)
    if changes:
        update = BINDINGS.update().where(BINDINGS.c.uuid == sa.bindparam("binding"))
        connection.execute(update, changes)


def _add_released_bindings() -> None:
    """Add a row for each binding that was released, and is still known by its first VAN.

    The UUID of that VAN's ARQ is a hash (version 5) of the binding's and the instance's. The
    binding's own cannot be recovered from it, so the row takes the ARQ's.
    """
    connection = op.get_bind()
    unreleased = {
        str(uuid.uuid5(uuid.UUID(row.uuid), row.instance_uuid))
        for row in connection.execute(sa.select(BINDINGS.c.uuid, BINDINGS.c.instance_uuid))
    }
    columns = VANS.c["arq_uuid", "instance_uuid", "project_id", "created_at", "updated_at"]
    is_hash = VANS.c.arq_uuid.like("________-____-5%")
    query = sa.select(*columns).where(is_hash, ~VANS.c.by_nova, VANS.c.instance_uuid.is_not(None))
    rows: dict[str, dict[str, Any]] = {}
    for van in connection.execute(query.order_by(VANS.c.created_at)):
        if van.arq_uuid not in unreleased:
            rows[van.arq_uuid] = {
                "uuid": van.arq_uuid,
                "state": "Released",
                "instance_uuid": van.instance_uuid,
                "project_id": van.project_id,
                "profile_name": "",
                "hostname": "",
                "created_at": van.created_at,
                "released_at": van.updated_at or van.created_at,
            }
    if rows:
        connection.execute(BINDINGS.insert(), list(rows.values()))


def _add_forgotten_vans() -> None:
    """Add the table, and fill it from each VAN's latest `van.forgotten` event."""
    forgotten = op.create_table(
        "accel_forgotten_vans",
        sa.Column("id", ID, primary_key=True),
        sa.Column("uuid", UUID, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("arq_uuid", UUID),
        sa.Column("instance_uuid", UUID),
        sa.Column("project_id", NAME),
        sa.Column("request_id", NAME),
        sa.UniqueConstraint("uuid", name="uq_accel_forgotten_vans_uuid"),
        **OPTIONS,
    )
    copied = ("created_at", "arq_uuid", "instance_uuid", "project_id", "request_id")
    history = sa.table("accel_history", *map(sa.column, ("id", "event", "van_uuid", *copied)))
    latest = (
        sa.select(sa.func.max(history.c.id))
        .where(history.c.event == "van.forgotten")
        .group_by(history.c.van_uuid)
        .correlate(None)
    )
    events = sa.select(history.c.van_uuid, *history.c[copied]).where(history.c.id.in_(latest))
    op.execute(forgotten.insert().from_select(["uuid", *copied], events))


def _add_flag(table_name: str, flag: str, text_column: str, prefix: str) -> None:
    """Add a boolean column, and set it where `text_column` starts with `prefix`."""
    column = sa.Column(flag, sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column(table_name, column)
    table = sa.table(table_name, sa.column(flag, sa.Boolean), sa.column(text_column))
    op.execute(table.update().where(table.c[text_column].like(f"{prefix}%")).values({flag: True}))


def _replace_capacity_index() -> None:
    """Leave it empty: `accel.ledger.admin.index_rebuild` fills it once the schema is whole."""
    op.drop_table("accel_stock")
    op.create_table(
        "accel_capacity_rows",
        sa.Column("id", ID, primary_key=True),
        sa.Column("deployable_id", ID, sa.ForeignKey("accel_deployables.id"), nullable=False),
        sa.Column("ordinal", sa.Integer, nullable=False),
        sa.Column("sort_key", sa.BigInteger, nullable=False),
        sa.Column("free", sa.Integer, nullable=False),
        sa.Column("state_hash", sa.BigInteger, nullable=False),
        sa.Column("host_id", ID, nullable=False, index=True),
        sa.Column("numa_node", sa.Integer),
        sa.Column("closed", sa.SmallInteger, nullable=False),
        sa.UniqueConstraint("deployable_id", "ordinal"),
        sa.Index(
            "ix_accel_capacity_rows_search", "sort_key", "closed", "host_id", "free", "numa_node"
        ),
        **OPTIONS,
    )


def _rehash_offer_classes() -> None:
    """Copy them under stable hashes, as they also record the offers that the fleet once had."""
    classes = op.create_table(
        "accel_offer_classes",
        sa.Column("id", ID, primary_key=True),
        sa.Column("offer_hash", sa.BigInteger, nullable=False, unique=True),
        sa.Column("resource_class", NAME, nullable=False, index=True),
        sa.Column("traits", sa.Text, nullable=False),
        sa.Column("content_varies", sa.Boolean, nullable=False),
        sa.Column("absent", sa.Boolean, nullable=False),
        sa.Column("max_units", sa.Integer, nullable=False),
        sa.Column("offer", sa.JSON, nullable=False),
        **OPTIONS,
    )
    plain = ("resource_class", "traits", "most", "varies")
    old = sa.table("accel_kinds", *(sa.column(name) for name in plain), sa.column("offer", sa.JSON))
    rows = {}
    for row in op.get_bind().execute(old.select()).all():
        offer = {"for_container": False, **row.offer}
        absent, varies = offer.pop("absent", False), bool(row.varies)
        text = json.dumps([offer, row.most, varies, absent], sort_keys=True, separators=(",", ":"))
        offer_hash = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest())
        rows[offer_hash] = {
            "offer_hash": offer_hash,
            "resource_class": row.resource_class,
            "traits": row.traits,
            "content_varies": varies,
            "absent": absent,
            "max_units": row.most,
            "offer": offer,
        }
    op.bulk_insert(classes, list(rows.values()))
    op.drop_table("accel_kinds")


def _rename_nova_offer_index() -> None:
    op.drop_index("ix_accel_deployables_menu_listed_as_idle_on_offer", "accel_deployables")
    for old, new, kind in (
        ("menu", "offer_set", WORD),
        ("listed_as", "offered_type", NAME),
        ("on_offer", "offered_units", sa.Integer()),
    ):
        op.alter_column("accel_deployables", old, new_column_name=new, existing_type=kind)
    op.create_index(
        None, "accel_deployables", ["offer_set", "offered_type", "idle", "offered_units"]
    )
    offer_sets = op.create_table(
        "accel_offer_sets",
        sa.Column("id", ID, primary_key=True),
        sa.Column("digest", WORD, nullable=False, unique=True),
        sa.Column("content", sa.JSON, nullable=False),
        **OPTIONS,
    )
    _move_rows("accel_menus", offer_sets, content="menu")


def _rename_pending_requests() -> None:
    pending_requests = op.create_table(
        "accel_pending_requests",
        sa.Column("id", ID, primary_key=True),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("expires_at", TIME, nullable=False),
        sa.Column("digest", WORD, nullable=False),
        sa.Column("request", sa.JSON, nullable=False),
        sa.Column("answered", sa.Boolean, nullable=False),
        sa.Column("instance_uuid", UUID),
        **OPTIONS,
    )
    _move_rows("accel_fetches", pending_requests, request="want")


def _move_rows(old_table: str, table: sa.Table, **old_names: str) -> None:
    """Copy a table's rows to a new one, and drop it. A rename would keep its constraints' names."""
    names = [column.name for column in table.c if column.name != "id"]
    columns = [old_names.get(name, name) for name in names]
    old = sa.table(old_table, *(sa.column(name) for name in ("id", *columns)))
    rows = sa.select(*old.c[tuple(columns)]).order_by(old.c.id)
    op.execute(table.insert().from_select(names, rows))
    op.drop_table(old_table)
