"""Prints what `accel discover` found."""

from collections.abc import Iterator, Sequence
from typing import Any

from accel import codec
from accel.cli.output import format_memory, print_json, print_table, say
from accel.model import offer_names
from accel.model.devices import drives
from accel.model.hardware import Device, Skipped
from accel.model.scheduling import fit

NOT_OFFERED = "not_offered_"


def show(
    found: Sequence[tuple[str, Device]],
    skipped: Sequence[Skipped],
    drivers: Sequence[str],
    form: str,
) -> None:
    """Print the devices found, by driver name, with their offers and what was skipped."""
    if form == "json":
        print_json({"devices": [_device_json(*each) for each in found], "skipped": skipped})
        return
    if offers := [row for _, device in found for row in _offer_rows(device)]:
        print_table(
            ["Device", "Product", "Memory", "NUMA", "Driver"],
            [
                (
                    d.address,
                    d.product_name or d.model,
                    format_memory(d.memory_mb),
                    d.numa_node,
                    driver,
                )
                for driver, d in found
            ],
            optional=["Memory"],
        )
        say("")
        headings = ["Device", "Offer", "Id", "Memory", "Class", "Free", "Traits"]
        print_table(headings, offers, optional=["Id", "Memory"])
    elif found or skipped:
        say("Nothing is offered.")
    else:
        say(f"No device was found by {', '.join(drivers)}.")
    for _, device in found:
        say(*_not_offered_notes(device))
    closed = {(d.address, part.closed) for _, d in found for part in d.deployables}
    for each in skipped:
        if (each.address, each.reason) in closed:
            say(f"{each.address} takes no binds: {each.reason}")
        else:
            say(f"{each.driver} skipped {each.address}: {each.reason}")


def _offer_rows(device: Device) -> Iterator[Sequence[object]]:
    """Yield a table row for each of the device's offers."""
    for part in device.deployables:
        for offer in part.offers:
            name = offer_names.label(offer)
            yield (
                device.address,
                name,
                "" if name == offer.name else offer.name,
                format_memory(offer.memory_mb),
                offer.resource_class,
                f"{fit.free_units(part, (), offer)} of {fit.total_units(part, offer)}",
                offer.traits,
            )
        if part.foreign and not part.offers:
            yield device.address, "none", "", None, "", f"{len(part.foreign)} foreign", ""


def _not_offered_notes(device: Device) -> Iterator[str]:
    """Yield a line for each way in which the device is not offered, with the reason."""
    if "clear_action" in device.board_info:
        yield (
            f"{device.address} is offered only once accel has erased it. Unless `accel host show` "
            f"has it as free or in use, run {drives.clean_command('HOST', device.address)}."
        )
    for key, reason in device.board_info.items():
        if key.startswith(NOT_OFFERED):
            form = key.removeprefix(NOT_OFFERED).replace("_", " ").replace("mig", "MIG")
            yield f"{device.address} is not offered {form}: {reason}"
        elif key.startswith("skipped "):
            yield f"{key.removeprefix('skipped ')} is not offered: {reason}"


def _device_json(driver: str, device: Device) -> dict[str, Any]:
    """Return the device as JSON data, with each offer's total and free units."""
    shown = {"driver": driver, **codec.dump(device)}
    for deployable, data in zip(device.deployables, shown["deployables"], strict=True):
        del data["wiping"]  # The agent's choice, which no driver sees.
        for offer, entry in zip(deployable.offers, data["offers"], strict=True):
            entry.update(
                total=fit.total_units(deployable, offer), free=fit.free_units(deployable, (), offer)
            )
    return shown
