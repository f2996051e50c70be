"""Turns the ledger's records into replies. Cyborg's fields come first, in Cyborg's shapes."""

import json
from datetime import datetime

from accel.api import microversions, policy, replies
from accel.api.context import RequestContext
from accel.bitstreams.source import ListedBitstream
from accel.ledger.sharing import queue_reasons
from accel.model.devices import fpga_wiping
from accel.model.devices.drives import StorageRecord
from accel.model.hardware import Image, Offer
from accel.model.records import (
    ArqRecord,
    Attachment,
    AttributeRecord,
    BindingRecord,
    DeployableRecord,
    DeviceRecord,
    EventRecord,
    HostRecord,
    ProfileRecord,
    QueueEntry,
    Record,
    VanRecord,
)
from accel.model.scheduling import fit
from accel.model.states import ArqState
from accel.model.supply.placement_inventory import ProviderContents, Publication
from accel.model.topology import UNKNOWN_LOCATION


def show_profile(ctx: RequestContext, record: ProfileRecord) -> replies.Profile:
    return {
        "uuid": record.uuid,
        "name": record.name,
        "description": record.description,
        "groups": record.groups,
        **_times_and_links(ctx, "device_profiles", record),
    }


def _visible_arq_state(ctx: RequestContext, record: ArqRecord) -> ArqState:
    """Return the state that callers see: with Nova, BindFailed is shown as BindStarted.

    Nova takes BindFailed for a success, and would start the server without its device.
    """
    hidden = record.state is ArqState.BIND_FAILED and ctx.backend.cloud.nova
    return ArqState.BIND_STARTED if hidden else record.state


def show_arq(ctx: RequestContext, record: ArqRecord) -> replies.Arq:
    handle = record.handle if record.state is ArqState.BOUND else None
    return {
        "uuid": record.uuid,
        "state": _visible_arq_state(ctx, record),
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
        **_times_and_links(ctx, "accelerator_requests", record),
    }


def show_device(ctx: RequestContext, record: DeviceRecord) -> replies.Device:
    storage, location = record.storage, record.location or UNKNOWN_LOCATION
    status: replies.DeviceStatus = {}
    if ctx.version >= microversions.DEVICE_STATUS:
        status["status"] = "enabled" if record.enabled else "maintaining"
    return {
        "uuid": record.uuid,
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
        "pci_path": location.pci_path,
        "peer_links": [{"kind": e.kind, "peer": e.peer, "count": e.count} for e in location.links],
        "partitions": [{"name": e.name, "members": e.members} for e in location.partitions],
        "driver": record.driver,
        "numa_node": record.numa_node,
        "disabled_reason": show_reason(ctx, record.disabled_reason),
        "missing": record.missing,
        "fault": record.fault,
        "drives": _show_drives(storage) if storage else [],
        "cleaning": bool(storage and storage.cleaning),
        "cleaning_fault": storage.fault if storage else None,
        **status,
        **_times_and_links(ctx, "devices", record),
    }


def _show_drives(storage: StorageRecord) -> list[replies.Drive]:
    return [
        {"address": each.address, "serial": each.serial, "clean": storage.is_clean(each)}
        for each in storage.report.drives
    ]


def show_deployable(ctx: RequestContext, record: DeployableRecord) -> replies.Deployable:
    """Build a deployable's reply. A private bitstream's id is shown only to admins."""
    spec, held = record.state.deployable, record.state.held
    assignment = record.state.assignment
    unavailable = record.state.with_hold().closed
    current = fit.current_offer(spec, held)
    loaded = record.loaded
    if loaded and not loaded.public and not ctx.allows(policy.ALL_PROJECTS):
        loaded = None
    offers = [
        show_offer(
            offer,
            total=fit.total_units(spec, offer),
            free=0 if unavailable else fit.free_units(spec, held, offer),
        )
        for offer in spec.offers
    ]
    return {
        "uuid": record.uuid,
        "name": record.name,
        "parent_id": None,
        "root_id": None,
        "device_id": record.device_id,
        "num_accelerators": fit.total_units(spec, current) if current else 0,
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
        "not_offered": [{"name": e.offer.name, "reason": e.reason} for e in spec.not_offered],
        "foreign": [{"name": each.name, "offer": each.place.offer} for each in spec.foreign],
        "unavailable": unavailable,
        "closed": spec.closed,
        "labels": record.labels,
        "pins": record.pins,
        "wiping": _show_wiping(ctx, record),
        "placement": _show_provider(record.publication),
        "supply": {
            "state": assignment.state,
            "scheduler": assignment.scheduler,
            "offer": assignment.offer,
        },
        **_times_and_links(ctx, "deployables", record),
    }


def _show_wiping(ctx: RequestContext, record: DeployableRecord) -> replies.Wiping | None:
    """Say how an FPGA is wiped, or None for other devices. Only admins see its project."""
    spec, project = record.state.deployable, record.state.reserved_for
    if not fpga_wiping.applies_to(spec):
        return None
    return {
        "mode": spec.wiping,
        "reserved": project is not None,
        "project_id": project if ctx.allows(policy.ALL_PROJECTS) else None,
        "remedy": fpga_wiping.why_not_scheduled(spec),
    }


def show_offer_summary(offer: Offer) -> replies.OfferSummary:
    """Return the fields that every list of offers has."""
    return {
        "name": offer.name,
        "display_name": offer.display_name or offer.name,
        "memory_mb": offer.memory_mb,
        "resource_class": offer.resource_class,
        "for_container": offer.for_container,
    }


def show_offer(offer: Offer, *, total: int, free: int) -> replies.Offer:
    return {
        **show_offer_summary(offer),
        "traits": offer.traits,
        "handle_type": offer.handle_type,
        "mode": offer.mode,
        "total": total,
        "free": free,
    }


def show_attribute(ctx: RequestContext, record: AttributeRecord) -> replies.Attribute:
    return {
        "uuid": record.uuid,
        "deployable_id": record.deployable_id,
        "key": record.key,
        "value": record.value,
        **_times_and_links(ctx, "attributes", record),
    }


def show_attachment(attachment: Attachment) -> replies.Attachment:
    return {
        "hypervisor": attachment.hypervisor,
        "guest": attachment.guest,
        "address": attachment.address,
        "location": attachment.location,
        "guest_uuid": attachment.guest_uuid,
    }


def show_van(ctx: RequestContext, record: VanRecord) -> replies.Van:
    handle, place = record.handle, record.place
    return {
        "uuid": record.uuid,
        "state": record.state,
        "type": handle.type if handle else None,
        "info": handle.info if handle else {},
        "details": handle.details if handle else {},
        "hostname": record.hostname,
        "deployable_uuid": record.deployable_uuid,
        "deployable_name": record.deployable_name,
        "numa_node": record.numa_node,
        "pci_path": record.pci_path,
        "partition": record.partition,
        "resource_class": record.resource_class,
        "product_name": record.product_name,
        "offer": place.offer,
        "display_name": record.display_name,
        "memory_mb": record.memory_mb,
        "position": place.position.name if place.position else None,
        "bitstream": _show_van_bitstream(place.image) if place.image else None,
        "arq_uuid": record.arq_uuid,
        "instance_uuid": record.instance_uuid,
        "project_id": record.project_id,
        "slot": record.slot,
        "incoming": record.incoming,
        "scheduler": record.scheduler,
        "attachment": show_attachment(record.attachment) if record.attachment else None,
        "guest_addresses": record.guest_addresses,
        "retrying": record.retrying,
        "fault": record.fault,
        **_times_and_links(ctx, "vans", record),
    }


def show_binding(ctx: RequestContext, record: BindingRecord) -> replies.Binding:
    queued = record.queued
    return {
        "uuid": record.uuid,
        "state": record.state,
        "instance_uuid": record.instance_uuid,
        "device_profile_name": record.profile_name,
        "hostname": record.hostname,
        "project_id": record.project_id,
        "fault": record.fault,
        "replaces": record.replaces,
        "moving_from": record.moving_from,
        "moving_to": record.moving_to,
        "expires_at": format_time(record.expires_at) if record.expires_at else None,
        "overdue": record.overdue,
        "position": queued.position if queued else None,
        "reason": show_queue_reason(ctx, queued) if queued else None,
        "queue_expires_at": format_time(queued.expires_at) if queued else None,
        "arqs": [show_arq(ctx, each) for each in record.arqs],
        "vans": [show_van(ctx, each) for each in record.vans],
        **_times_and_links(ctx, "bindings", record),
    }


def show_queue_reason(ctx: RequestContext, entry: QueueEntry) -> str:
    """Return what a queued binding waits for. Only those who may ask why get each card's reason."""
    reason = entry.reason
    if not (ctx.is_self_service or ctx.allows("accel:candidate:get_all")):
        reason = queue_reasons.without_cards(reason)
    if held := entry.held_back:
        cards = "1 card is" if len(held.addresses) == 1 else f"{len(held.addresses)} cards are"
        until = f"{held.until:%Y-%m-%d %H:%M:%S} UTC"
        return f"{cards} held back for it on {held.hostname} until {until}. {reason}"
    return reason


def show_reason(ctx: RequestContext, given: str | None) -> str | None:
    """Return an operator's reason, which may name any project and so is only for admins."""
    return given if given and ctx.allows(policy.ALL_PROJECTS) else None


def show_host(ctx: RequestContext, record: HostRecord) -> replies.Host:
    return {
        "name": record.name,
        "node": record.node,
        "alive": record.alive,
        "drained": record.drained is not None,
        "drain_reason": show_reason(ctx, record.drained),
        "seen_at": format_time(record.seen_at),
        "boot_id": record.boot_id,
        "clones": [
            {"boot_id": c.boot_id, "seen_at": format_time(c.seen_at)} for c in record.clones
        ],
        "skipped": [
            {"driver": each.driver, "address": each.address, "reason": each.reason}
            for each in record.skipped
        ],
        "created_at": format_time(record.created_at),
        "links": _self_links(ctx, "hosts", record.name),
    }


def show_event(record: EventRecord) -> replies.Event:
    return {
        "id": record.id,
        "created_at": format_time(record.created_at),
        "event": record.event,
        "hostname": record.hostname,
        "subject": record.subject,
        "van_uuid": record.van_uuid,
        "arq_uuid": record.arq_uuid,
        "instance_uuid": record.instance_uuid,
        "project_id": record.project_id,
        "request_id": record.request_id,
        "detail": record.detail,
    }


def _show_provider(publication: Publication) -> replies.PlacementProvider | None:
    """Return what Placement shows of a deployable, or None before any try to publish it."""
    if publication.shown is None and publication.fault is None:
        return None
    provider = publication.shown or ProviderContents()
    return {
        "offer": provider.offer,
        "inventories": {
            resource_class: {"total": inventory.total, "reserved": inventory.reserved}
            for resource_class, inventory in provider.inventories.items()
        },
        "traits": provider.traits,
        "left_out": provider.left_out,
        "fault": publication.fault,
    }


def show_bitstream(item: ListedBitstream) -> replies.Bitstream:
    image = item.image
    return {
        "id": item.id,
        "name": item.name,
        "source": item.source,
        "format": image.format if image else None,
        "size": image.size if image else None,
        "digest": image.digest if image else None,
        "interface": image.interface if image else None,
        "function_id": image.function_id if image else None,
        "function_name": image.function_name if image else None,
        "contexts": image.contexts if image else None,
        "public": image.public if image else None,
        "signed": bool(image and image.signature),
        "fault": item.fault,
    }


def _show_van_bitstream(image: Image) -> replies.VanBitstream:
    return {
        "id": image.id,
        "digest": image.digest,
        "function_id": image.function_id,
        "function_name": image.function_name,
    }


def _times_and_links(
    ctx: RequestContext, collection: str, record: Record
) -> replies.RecordMetadata:
    """Return the fields with which every record's reply ends."""
    return {
        "created_at": format_time(record.created_at),
        "updated_at": format_time(record.updated_at) if record.updated_at else None,
        "links": _self_links(ctx, collection, record.uuid),
    }


def _self_links(ctx: RequestContext, collection: str, key: str) -> list[replies.Link]:
    return [{"href": f"{ctx.base_url}/v2/{collection}/{key}", "rel": "self"}]


def format_time(moment: datetime) -> str:
    """Format one of the ledger's naive UTC times as ISO 8601, with its offset."""
    return f"{moment.isoformat(timespec='seconds')}+00:00"
