"""The schema. A change here needs a migration; a test compares the two."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

metadata = sa.MetaData(
    naming_convention={
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "pk": "pk_%(table_name)s",
    }
)

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TIME = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb")
JSON = sa.JSON(none_as_null=True)
UUID = sa.String(36)
NAME = sa.String(255)
WORD = sa.String(32)


def _table(name: str, *parts: Any) -> sa.Table:
    """Define a table with an `id`."""
    # The prefix lets an unchanged cyborg.conf work: its database has tables of these names.
    return sa.Table(
        f"accel_{name}",
        metadata,
        sa.Column("id", ID, primary_key=True),
        *parts,
        sqlite_autoincrement=True,
    )


def _record(name: str, *parts: Any) -> sa.Table:
    """Define a table with the columns of a `Record`: an id, a UUID and two times."""
    return _table(
        name,
        sa.Column("uuid", UUID, nullable=False, unique=True),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("updated_at", TIME),
        *parts,
    )


# Whoever changes anything on a host first locks its row.
hosts = _record(
    "hosts",
    sa.Column("name", NAME, nullable=False, unique=True),
    sa.Column("node", NAME, nullable=False, index=True),
    sa.Column("boot_id", NAME, nullable=False),
    # The number of its last report, and the digest that its heartbeats must match.
    sa.Column("serial", sa.BigInteger, nullable=False),
    sa.Column("digest", WORD, nullable=False),
    sa.Column("skipped", JSON, nullable=False),
    sa.Column("seen_at", TIME, nullable=False),
    # Whether Placement and the history were last told that it is silent. Claims go by seen_at.
    sa.Column("silent", sa.Boolean, nullable=False),
    # Set while an operator keeps new binds off it: the reason given, which may be empty.
    sa.Column("drained", NAME),
    # Whether accel drained it because it has a clone, and so may also resume it.
    sa.Column("drained_for_clone", sa.Boolean, nullable=False, server_default=sa.false()),
    # Set while other boot ids are heard under its name, or its agent has said that it stopped.
    sa.Column("boots", JSON),
)

devices = _record(
    "devices",
    sa.Column("host_id", ID, sa.ForeignKey("accel_hosts.id"), nullable=False),
    sa.Column("address", NAME, nullable=False),
    sa.Column("driver", NAME, nullable=False),
    sa.Column("type", NAME, nullable=False),
    sa.Column("vendor", NAME, nullable=False),
    sa.Column("model", NAME, nullable=False),
    sa.Column("numa_node", sa.Integer),
    sa.Column("board_info", JSON, nullable=False),
    sa.Column("vendor_info", sa.Text, nullable=False),
    sa.Column("enabled", sa.Boolean, nullable=False),
    sa.Column("missing", sa.Boolean, nullable=False),
    sa.Column("fault", sa.Text),
    sa.Column("serial", sa.BigInteger, nullable=False),
    sa.Column("digest", WORD, nullable=False),
    sa.Column("product_name", sa.Text),
    sa.Column("memory_mb", sa.BigInteger),
    # A `Location`: its PCI path, links and partitions.
    sa.Column("location", JSON),
    # Whether its drives, if it has any, are clean.
    sa.Column("storage", JSON),
    # Set once its agent has had to replace a damaged journal; orders repeat it.
    sa.Column("journal_id", UUID),
    # Whether its fault is that another device has a deployable of the same name.
    sa.Column("name_clash", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("disabled_reason", NAME),
    sa.UniqueConstraint("host_id", "address"),
)

# Where each drive was last seen. A row outlives its device, which may be forgotten.
drives = _table(
    "drives",
    sa.Column("serial", NAME, nullable=False, unique=True),
    sa.Column("device_id", ID, nullable=False),
    # An erase from before it arrived there, which therefore does not make it clean.
    sa.Column("lapsed_erasure", UUID),
)

deployables = _record(
    "deployables",
    sa.Column("device_id", ID, sa.ForeignKey("accel_devices.id"), nullable=False, index=True),
    sa.Column("name", sa.String(512), nullable=False, unique=True),
    sa.Column("rp_uuid", UUID, nullable=False, unique=True),
    # `StoredDeployable.spec`: the driver's description, with the foreign units.
    sa.Column("shape", JSON, nullable=False),
    # `StoredDeployable.overrides`: what operators have added, as attributes or in Placement.
    sa.Column("added", JSON, nullable=False),
    sa.Column("loaded", JSON),
    # The project whose data an FPGA's memory may hold.
    sa.Column("last_project", NAME),
    sa.Column("generation", sa.BigInteger, nullable=False),
    # Set while the agent has work to do: when to send its order again.
    sa.Column("due_at", TIME, index=True),
    sa.Column("attempts", sa.Integer, nullable=False),
    # Each change that Placement may need raises the revision and sets publish_at.
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("publish_at", TIME, index=True),
    sa.Column("publication", JSON, nullable=False),
    # Set while the provider is known to show what `publication` says.
    sa.Column("provider_generation", sa.BigInteger),
    # `StoredDeployable.assignment`: to which scheduler it is offered, and as what.
    sa.Column("listing", JSON),
    # Nova's offer index, which `accel.ledger.supply.nova_offer_index` describes.
    sa.Column("offer_set", WORD),
    sa.Column("offered_type", NAME),
    sa.Column("idle", sa.Boolean),
    sa.Column("offered_units", sa.Integer),
    # The traits by which Nova finds it for a profile: see `accel.model.supply.nova_marks`.
    sa.Column("marks", JSON),
    sa.Column("free_part", NAME),
    # The queued binding for which it is held back. The time stays if the hold runs out.
    sa.Column("held_for", UUID, index=True),
    sa.Column("held_until", TIME),
    # When it last changed in a way that may have made room, for the queue.
    sa.Column("freed_at", TIME, index=True),
    sa.Index(None, "offer_set", "offered_type", "idle", "offered_units"),
    sa.Index("ix_accel_deployables_free_part", "offer_set", "free_part"),
)

# Each distinct offer, as far as matching it to a request goes. A row outlives its offers.
offer_classes = _table(
    "offer_classes",
    sa.Column("offer_hash", sa.BigInteger, nullable=False, unique=True),
    sa.Column("resource_class", NAME, nullable=False, index=True),
    # Each between spaces, for LIKE.
    sa.Column("traits", sa.Text, nullable=False),
    # A loaded bitstream may give it further traits.
    sa.Column("content_varies", sa.Boolean, nullable=False),
    # Its driver knows the offer, but cannot make it now.
    sa.Column("absent", sa.Boolean, nullable=False),
    sa.Column("max_units", sa.Integer, nullable=False),
    sa.Column("offer", JSON, nullable=False),
)

# The index for finding hosts: see `accel.ledger.capacity_index`. It never decides a claim.
capacity_rows = _table(
    "capacity_rows",
    sa.Column("deployable_id", ID, sa.ForeignKey("accel_deployables.id"), nullable=False),
    sa.Column("ordinal", sa.Integer, nullable=False),
    sa.Column("sort_key", sa.BigInteger, nullable=False),
    sa.Column("free", sa.Integer, nullable=False),
    sa.Column("state_hash", sa.BigInteger, nullable=False),
    # On a deployable's first row: its `CardRoom` as JSON, from which `host_rows` are made.
    sa.Column("card_room", sa.Text),
    # Copies of the state of its device and its host.
    sa.Column("host_id", ID, nullable=False, index=True),
    sa.Column("location_hash", sa.Integer, nullable=False, server_default="0"),
    sa.Column("numa_node", sa.Integer),
    sa.Column("closed", sa.SmallInteger, nullable=False),
    sa.UniqueConstraint("deployable_id", "ordinal"),
    sa.Index("ix_accel_capacity_rows_search", "sort_key", "closed", "host_id", "free", "numa_node"),
)

# The same index for whole hosts: see `accel.ledger.host_index`.
host_rows = _table(
    "host_rows",
    sa.Column("host_id", ID, nullable=False, index=True),
    sa.Column("sort_key", sa.BigInteger, nullable=False),
    sa.Column("closed", sa.SmallInteger, nullable=False),
    sa.Column("room", sa.Integer, nullable=False),
    sa.Column("free", sa.Integer, nullable=False),
    sa.Column("numa_node", sa.Integer),
    sa.Index(
        "ix_accel_host_rows_search", "sort_key", "closed", "room", "host_id", "free", "numa_node"
    ),
)

# Each distinct set of types that deployables can offer to Nova.
offer_sets = _table(
    "offer_sets",
    sa.Column("digest", WORD, nullable=False, unique=True),
    sa.Column("content", JSON, nullable=False),
)

# A group of a profile that Nova has just read, and so is about to schedule.
pending_requests = _table(
    "pending_requests",
    sa.Column("created_at", TIME, nullable=False),
    sa.Column("expires_at", TIME, nullable=False),
    sa.Column("digest", WORD, nullable=False),
    sa.Column("request", JSON, nullable=False),
    sa.Column("answered", sa.Boolean, nullable=False),
    # Set once a bind has followed.
    sa.Column("instance_uuid", UUID),
)

# The requests with a bitstream that regions show in Placement, by their resource class.
functions = _table(
    "functions",
    sa.Column("name", NAME, nullable=False, unique=True),
    sa.Column("request", JSON, nullable=False),
    sa.Column("created_at", TIME, nullable=False),
    sa.Column("asked_at", TIME, nullable=False),
)

# The profiles that Nova has fetched, and for which providers are marked.
marked_profiles = _table(
    "marked_profiles",
    sa.Column("profile_uuid", UUID, nullable=False, unique=True),
    sa.Column("choices", JSON, nullable=False),
    sa.Column("changed_at", TIME, nullable=False),
    sa.Column("asked_at", TIME, nullable=False),
    # While deployables are being marked for new choices: the id of the last that has been.
    sa.Column("marked_to", ID),
    # The turn of the last fetch, and the fetches that no bind has followed yet.
    sa.Column("turn", sa.Integer, nullable=False),
    sa.Column("unbound", JSON, nullable=False),
)

# One row, once a conductor has asked Nova for its release.
nova = _table(
    "nova",
    # Null until Nova has answered.
    sa.Column("api_attaches_mdev", sa.Boolean),
    # Why Nova is offered no mdevs; empty if it is.
    sa.Column("mdev_refusal", sa.Text, nullable=False),
)

# The one host that serves each demand of Kubernetes.
demands = _table(
    "demands",
    sa.Column("name", NAME, nullable=False, unique=True),
    sa.Column("host_id", ID, sa.ForeignKey("accel_hosts.id"), nullable=False, index=True),
    sa.Column("expires_at", TIME, nullable=False),
)

attributes = _record(
    "attributes",
    sa.Column("deployable_id", ID, sa.ForeignKey("accel_deployables.id"), nullable=False),
    sa.Column("key", NAME, nullable=False),
    sa.Column("value", NAME, nullable=False),
    sa.Column("from_driver", sa.Boolean, nullable=False),
    sa.Index(None, "deployable_id", "key"),
)

profiles = _record(
    "profiles",
    sa.Column("name", NAME, nullable=False, unique=True),
    sa.Column("description", NAME),
    sa.Column("groups", JSON, nullable=False),
    # Set on an earlier version of a changed profile, which older ARQs keep. `name` is its UUID.
    sa.Column("former_name", NAME, index=True),
)

# Released bindings stay for a while, so that a late copy of the call does not bind them again.
bindings = _record(
    "bindings",
    sa.Column("state", WORD, nullable=False, server_default="BindStarted"),
    # The profile's groups, and the fields of `BindingOptions`.
    sa.Column("request", JSON),
    sa.Column("bound_at", TIME),
    sa.Column("released_at", TIME, index=True),
    sa.Column("instance_uuid", UUID, nullable=False, index=True),
    sa.Column("profile_name", NAME, nullable=False),
    # Empty until it leaves the queue for a host.
    sa.Column("hostname", NAME, nullable=False),
    sa.Column("project_id", NAME, index=True),
    # Set until the move that it is part of has been confirmed.
    sa.Column("replaces", UUID, index=True, unique=True),
    # How many ARQs it was made with. With fewer, it has failed.
    sa.Column("units", sa.Integer, nullable=False, server_default="0"),
    # When its lease ends, and from then on why it cannot be released yet.
    sa.Column("expires_at", TIME),
    sa.Column("overdue", sa.Text),
    sa.Column("leased_at", TIME),
    # When a conductor next looks at the lease.
    sa.Column("lease_due_at", TIME, index=True),
    # When its agent was asked whether the units are open, until it has answered.
    sa.Column("lease_asked_at", TIME),
    # A member made it for itself.
    sa.Column("self_service", sa.Boolean, nullable=False, server_default=sa.false()),
    # The project of the service that made it for another.
    sa.Column("bound_by", NAME, index=True),
    # When and why it failed in the queue. Any other failure is recorded on its ARQs.
    sa.Column("failed_at", TIME, index=True),
    sa.Column("fault", sa.Text),
)

# A row for each binding that is `Queued`.
queue = _table(
    "queue",
    sa.Column("binding_uuid", UUID, nullable=False, unique=True),
    sa.Column("project_id", NAME),
    # A digest that requests share if they fit in the same places.
    sa.Column("shape", WORD, nullable=False),
    # How many cards it amounts to.
    sa.Column("size", sa.Double, nullable=False),
    sa.Column("profile_uuid", UUID, nullable=False),
    sa.Column("expires_at", TIME, nullable=False, index=True),
    # A `QueuedRequest`.
    sa.Column("request", JSON, nullable=False),
    # Why it did not fit when it was last tried.
    sa.Column("reason", sa.Text, nullable=False),
    sa.Index(None, "project_id", "shape", "id"),
)

arqs = _record(
    "arqs",
    sa.Column("state", WORD, nullable=False),
    sa.Column("profile_id", ID, sa.ForeignKey("accel_profiles.id"), nullable=False, index=True),
    sa.Column("group_id", sa.Integer, nullable=False),
    sa.Column("resource_class", NAME, nullable=False),
    sa.Column("project_id", NAME, index=True),
    sa.Column("binding_uuid", UUID, sa.ForeignKey("accel_bindings.uuid"), index=True),
    sa.Column("instance_uuid", UUID),
    # Its order among the instance's units. Two first binds of one instance lock different
    # hosts; both take slot 0, so one of them has to look again.
    sa.Column("slot", sa.Integer),
    # At the destination of a move, where it shares its slot with the request that it replaces.
    sa.Column("incoming", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("host_id", ID, sa.ForeignKey("accel_hosts.id"), index=True),
    sa.Column("hostname", NAME),
    sa.Column("rp_uuid", UUID),
    sa.Column("van_uuid", UUID, sa.ForeignKey("accel_vans.uuid"), unique=True),
    sa.Column("fault", sa.Text),
    # When to tell Nova, again, how the bind ended.
    sa.Column("event_due_at", TIME, index=True),
    # When its server and its allocations were first found gone.
    sa.Column("orphaned_at", TIME, index=True),
    sa.UniqueConstraint("instance_uuid", "slot", "incoming"),
    sa.Index(None, "state", "created_at"),
)

# Released VANs stay, so that one that reappears on its host is known to be ours.
vans = _record(
    "vans",
    sa.Column("deployable_id", ID, sa.ForeignKey("accel_deployables.id"), nullable=False),
    sa.Column("state", WORD, nullable=False),
    sa.Column("request", JSON, nullable=False),
    sa.Column("unit", JSON, nullable=False),
    # Copied from its offer at the claim, as a VAN may outlive the offer.
    sa.Column("display_name", sa.Text),
    sa.Column("memory_mb", sa.BigInteger),
    # The name of its position while it has an owner. The key keeps one from being given twice.
    sa.Column("seat", NAME),
    # Bound by PATCH, so an allocation in Placement accounts for it.
    sa.Column("by_nova", sa.Boolean, nullable=False),
    sa.Column("arq_uuid", UUID),
    sa.Column("instance_uuid", UUID),
    sa.Column("project_id", NAME),
    sa.Column("request_id", NAME),
    sa.Column("fault", sa.Text),
    sa.Column("attachment", JSON),
    # Set from an operator's call to end its quarantine until the agent has answered.
    sa.Column("recovery", JSON),
    sa.UniqueConstraint("deployable_id", "seat"),
    sa.Index(None, "deployable_id", "state"),
    sa.Index(None, "instance_uuid", "state"),
    sa.Index(None, "state", "created_at"),
)

# The VANs that were not yet clean when their device was forgotten, in case it comes back.
forgotten_vans = _table(
    "forgotten_vans",
    sa.Column("uuid", UUID, nullable=False, unique=True),
    sa.Column("created_at", TIME, nullable=False),
    sa.Column("arq_uuid", UUID),
    sa.Column("instance_uuid", UUID),
    sa.Column("project_id", NAME),
    sa.Column("request_id", NAME),
)

# The guest address of each of an instance's slots. It outlives the units, for the next ones.
slots = _table(
    "slots",
    sa.Column("instance_uuid", UUID, nullable=False, unique=True),
    # By hypervisor, and then by slot.
    sa.Column("addresses", JSON, nullable=False),
    sa.Column("updated_at", TIME, nullable=False, index=True),
)

# The tokens of the token strategy, apart from the admin's in the token file.
tokens = _record(
    "tokens",
    sa.Column("project_id", NAME, nullable=False),
    sa.Column("role", WORD, nullable=False),
    sa.Column("secret_hash", sa.String(64), nullable=False),
    sa.Column("expires_at", TIME),
)

# A claim locks its project's row, after its hosts'.
quotas = _table(
    "quotas",
    sa.Column("project_id", NAME, nullable=False, unique=True),
    sa.Column("quota", JSON, nullable=False),
)

# Each period in which a project held a unit. A row outlives its VAN, its host and the history.
usage = _table(
    "usage",
    sa.Column("van_uuid", UUID, nullable=False, index=True),
    sa.Column("project_id", NAME),
    sa.Column("instance_uuid", UUID, nullable=False),
    sa.Column("resource_class", NAME, nullable=False),
    sa.Column("model", NAME, nullable=False),
    # Of a card.
    sa.Column("share", sa.Double, nullable=False),
    # In seconds since the epoch, which every database subtracts alike.
    sa.Column("started", sa.Double, nullable=False),
    sa.Column("ended", sa.Double),
    sa.Index(None, "ended", "project_id"),
    # Reports add up from these alone, in the order of their groups.
    sa.Index("ix_accel_usage_report", "project_id", "model", "ended", "started", "share"),
    sa.Index("ix_accel_usage_instances", "instance_uuid", "ended", "started"),
)

history = _table(
    "history",
    sa.Column("created_at", TIME, nullable=False, index=True),
    sa.Column("event", WORD, nullable=False),
    sa.Column("hostname", NAME, index=True),
    sa.Column("subject", sa.String(512)),
    sa.Column("van_uuid", UUID, index=True),
    sa.Column("arq_uuid", UUID),
    sa.Column("instance_uuid", UUID, index=True),
    sa.Column("project_id", NAME),
    sa.Column("request_id", NAME, index=True),
    sa.Column("detail", sa.Text),
)

notifications = _table(
    "notifications",
    sa.Column("created_at", TIME, nullable=False, index=True),
    sa.Column("due_at", TIME, nullable=False, index=True),
    sa.Column("payload", JSON, nullable=False),
)

# The providers of forgotten deployables, until they have been deleted from Placement.
retired = _table(
    "retired",
    sa.Column("rp_uuid", UUID, nullable=False, unique=True),
    sa.Column("due_at", TIME, nullable=False),
    # The traits that accel may have set on it.
    sa.Column("traits", JSON, nullable=False),
)

# One row: how much time conductors have seen pass, and where the clock skipped some.
clock = _table("clock", sa.Column("timeline", JSON, nullable=False))

# The counters of /metrics, to which every process adds.
tallies = _table(
    "tallies",
    sa.Column("series", NAME, nullable=False, unique=True),
    sa.Column("value", sa.Double, nullable=False),
)

# One row, and only on Galera: see `accel.db.galera`.
last_commit = _table(
    "last_commit",
    sa.Column("node", sa.Text, nullable=False),
    sa.Column("serial", sa.BigInteger, nullable=False),
    # The serial of the last commit on any other node.
    sa.Column("serial_elsewhere", sa.BigInteger, nullable=False),
)

# A row for each job that must not run twice at once. It is updated, as Galera sees no read lock.
job_locks = _table(
    "job_locks",
    sa.Column("name", NAME, nullable=False, unique=True),
    sa.Column("serial", sa.BigInteger, nullable=False),
)

# Everything that has been taken over from Cyborg, so that a second import skips it.
imported = _table("imported", sa.Column("uuid", UUID, nullable=False, unique=True))
