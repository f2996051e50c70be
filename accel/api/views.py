"""Records as the API shows them. Cyborg's fields come first, in Cyborg's shapes."""

import json
from dataclasses import asdict
from datetime import datetime

from accel.api import microversions, policy
from accel.api.context import Json, RequestContext
from accel.bitstreams.source import ListedBitstream
from accel.model.devices import fpga_wiping
from accel.model.devices.drives import StorageRecord
from accel.model.hardware import Image, Offer
from accel.model.records import (
    ArqRecord,
    AttributeRecord,
    BindingRecord,
    DeployableRecord,
    DeviceRecord,
    EventRecord,
    HostRecord,
    ProfileRecord,
    Record,
    VanRecord,
)
from accel.model.scheduling import fit
from accel.model.states import ArqState
from accel.model.supply.placement_inventory import ProviderContents, Publication


def show_profile(ctx: RequestContext, record: ProfileRecord) -> Json:
    shown = {"name": record.name, "description": record.description, "groups": record.groups}
    return _framed(ctx, "device_profiles", record, shown)


def shown_arq_state(ctx: RequestContext, record: ArqRecord) -> ArqState:
    """Nova takes BindFailed for a success, and would start the server without its device."""
    hidden = record.state is ArqState.BIND_FAILED and ctx.backend.cloud.nova
    return ArqState.BIND_STARTED if hidden else record.state


def show_arq(ctx: RequestContext, record: ArqRecord) -> Json:
    handle = record.handle if record.state is ArqState.BOUND else None
    shown = {
        "state": shown_arq_state(ctx, record),
        "device_profile_name": record.profile_name,
        "device_profile_group_id": record.group_id,
        "hostname": record.hostname,
        "device_rp_uuid": record.rp_uuid,
        "instance_uuid": record.instance_uuid,
        "project_id": record.project_id,
        "attach_handle_type": handle.type if handle else "",
        "attach_handle_uuid": record.van_uuid if handle else None,
        "attach_handle_info": handle.info if handle else {},
        "binding_uuid": record.binding_uuid,
        "fault": record.fault,
    }
    return _framed(ctx, "accelerator_requests", record, shown)


def show_device(ctx: RequestContext, record: DeviceRecord) -> Json:
    storage = record.storage
    shown: Json = {
        "type": record.type,
        "vendor": record.vendor,
        "model": record.model,
        "hostname": record.hostname,
        "std_board_info": json.dumps(record.board_info),
        "vendor_board_info": record.vendor_info,
        "device_id": record.id,
        "product_name": record.product_name,
        "memory_mb": record.memory_mb,
        "address": record.address,
        "pci_path": record.pci_path or [],
        "driver": record.driver,
        "numa_node": record.numa_node,
        "missing": record.missing,
        "fault": record.fault,
        "drives": _drives(storage) if storage else [],
        "cleaning": bool(storage and storage.cleaning),
        "cleaning_fault": storage and storage.fault,
    }
    if ctx.version >= microversions.DEVICE_STATUS:
        shown["status"] = "enabled" if record.enabled else "maintaining"
    return _framed(ctx, "devices", record, shown)


def _drives(storage: StorageRecord) -> list[Json]:
    return [
        {"address": each.address, "serial": each.serial, "clean": storage.is_clean(each)}
        for each in storage.report.drives
    ]


def show_deployable(ctx: RequestContext, record: DeployableRecord) -> Json:
    shape, held = record.state.deployable, record.state.held
    current = fit.current_offer(shape, held)
    loaded = record.loaded
    if loaded and not loaded.public and not ctx.allows(policy.ALL_PROJECTS):
        loaded = None
    offers = [
        {
            **show_offer_summary(offer),
            "traits": offer.traits,
            "handle_type": offer.handle_type,
            "mode": offer.mode,
            "total": fit.total_units(shape, offer),
            "free": 0 if record.state.closed else fit.free_units(shape, held, offer),
        }
        for offer in shape.offers
    ]
    shown = {
        "name": record.name,
        "parent_id": None,
        "root_id": None,
        "device_id": record.device_id,
        "num_accelerators": fit.total_units(shape, current) if current else 0,
        "rp_uuid": record.rp_uuid,
        "driver_name": record.driver.removesuffix("_driver"),
        "bitstream_id": loaded.id if loaded else None,
        "attributes_list": json.dumps([{each.key: each.value} for each in record.attributes]),
        # Not "id", which openstacksdk would use in place of the UUID.
        "deployable_id": record.id,
        "hostname": record.hostname,
        "device_uuid": record.device_uuid,
        "product_name": record.product_name,
        "offers": offers,
        "not_offered": [{"name": e.offer.name, "reason": e.reason} for e in shape.not_offered],
        "foreign": [{"name": each.name, "offer": each.place.offer} for each in shape.foreign],
        "unavailable": record.state.closed,
        "closed": shape.closed,
        "wiping": _wiping(ctx, record),
        "placement": _placement(record.publication),
        "supply": {n: getattr(record.state.assignment, n) for n in ("state", "scheduler", "offer")},
    }
    return _framed(ctx, "deployables", record, shown)


def _wiping(ctx: RequestContext, record: DeployableRecord) -> Json | None:
    """Only an admin learns which project an FPGA is reserved for."""
    shape, project = record.state.deployable, record.state.reserved_for
    if not fpga_wiping.applies_to(shape):
        return None
    return {
        "mode": shape.wiping,
        "reserved": project is not None,
        "project_id": project if ctx.allows(policy.ALL_PROJECTS) else None,
        "remedy": fpga_wiping.why_not_scheduled(shape),
    }


def show_offer_summary(offer: Offer) -> Json:
    """What every list of offers shows of each."""
    return {
        "name": offer.name,
        "display_name": offer.display_name or offer.name,
        "memory_mb": offer.memory_mb,
        "resource_class": offer.resource_class,
        "for_container": offer.for_container,
    }


def show_attribute(ctx: RequestContext, record: AttributeRecord) -> Json:
    shown = {"deployable_id": record.deployable_id, "key": record.key, "value": record.value}
    return _framed(ctx, "attributes", record, shown)


def show_van(ctx: RequestContext, record: VanRecord) -> Json:
    handle, place = record.handle, record.place
    shown = {
        "state": record.state,
        "type": handle.type if handle else None,
        "info": handle.info if handle else {},
        "details": handle.details if handle else {},
        "hostname": record.hostname,
        "deployable_uuid": record.deployable_uuid,
        "deployable_name": record.deployable_name,
        "numa_node": record.numa_node,
        "resource_class": record.resource_class,
        "product_name": record.product_name,
        "offer": place.offer,
        "display_name": record.display_name,
        "memory_mb": record.memory_mb,
        "position": place.position.name if place.position else None,
        "bitstream": _bitstream(place.image) if place.image else None,
        "arq_uuid": record.arq_uuid,
        "instance_uuid": record.instance_uuid,
        "project_id": record.project_id,
        "slot": record.slot,
        "incoming": record.incoming,
        "scheduler": record.scheduler,
        "attachment": record.attachment and vars(record.attachment),
        "guest_addresses": record.guest_addresses,
        "retrying": record.retrying,
        "fault": record.fault,
    }
    return _framed(ctx, "vans", record, shown)


def show_binding(ctx: RequestContext, record: BindingRecord) -> Json:
    shown = {
        "state": record.state,
        "instance_uuid": record.instance_uuid,
        "device_profile_name": record.profile_name,
        "hostname": record.hostname,
        "project_id": record.project_id,
        "fault": record.fault,
        "replaces": record.replaces,
        "arqs": [show_arq(ctx, each) for each in record.arqs],
        "vans": [show_van(ctx, each) for each in record.vans],
    }
    return _framed(ctx, "bindings", record, shown)


def show_host(ctx: RequestContext, record: HostRecord) -> Json:
    return {
        "name": record.name,
        "node": record.node,
        "alive": record.alive,
        "drained": record.drained is not None,
        "drain_reason": record.drained or None,
        "seen_at": _time(record.seen_at),
        "boot_id": record.boot_id,
        "clones": [{"boot_id": c.boot_id, "seen_at": _time(c.seen_at)} for c in record.clones],
        "skipped": [vars(each) for each in record.skipped],
        "created_at": _time(record.created_at),
        "links": _links(ctx, "hosts", record.name),
    }


def show_event(_ctx: RequestContext, record: EventRecord) -> Json:
    return {**vars(record), "created_at": _time(record.created_at)}


def _placement(publication: Publication) -> Json | None:
    if publication.shown is None and publication.fault is None:
        return None
    return {**asdict(publication.shown or ProviderContents()), "fault": publication.fault}


def show_bitstream(_ctx: RequestContext, item: ListedBitstream) -> Json:
    read = ("format", "size", "digest", "interface", "function_id", "function_name", "contexts")
    return {
        "id": item.id,
        "name": item.name,
        "source": item.source,
        **{name: item.image and getattr(item.image, name) for name in (*read, "public")},
        "signed": bool(item.image and item.image.signature),
        "fault": item.fault,
    }


def _bitstream(image: Image) -> Json:
    return {name: getattr(image, name) for name in ("id", "digest", "function_id", "function_name")}


def _framed(ctx: RequestContext, collection: str, record: Record, shown: Json) -> Json:
    return {
        "uuid": record.uuid,
        **shown,
        "created_at": _time(record.created_at),
        "updated_at": _time(record.updated_at) if record.updated_at else None,
        "links": _links(ctx, collection, record.uuid),
    }


def _links(ctx: RequestContext, collection: str, key: str) -> list[Json]:
    return [{"href": f"{ctx.base_url}/v2/{collection}/{key}", "rel": "self"}]


def _time(moment: datetime) -> str:
    return f"{moment.isoformat(timespec='seconds')}+00:00"
