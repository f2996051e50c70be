"""accel explain"""

from collections.abc import Mapping, Sequence
from typing import Any

import click

from accel.cli import completion, options
from accel.cli.output import connect, format_option, print_json, print_table, say
from accel.cli.suggestions import suggest_host, suggest_profile

OFFERED = {
    "nova": "offered to Nova",
    "kubernetes": "offered to Kubernetes",
    "other_type": "open as another type",
}


@click.command()
@click.argument("profile", shell_complete=completion.profiles)
@options.host("Look only at this host.")
@click.option("--numa-node", type=int, help="Look only at devices on this NUMA node.")
@click.option(
    "--numa-policy",
    type=click.Choice(["required"], case_sensitive=False),
    help="Keep all the units on one NUMA node.",
)
@options.handle_types("Look only at units with this type of handle, such as PCI.")
@options.project("Keep within this project's quota.")
@click.option("--limit", type=int, default=10, show_default=True, help="How many hosts to list.")
@format_option
def explain(
    profile: str,
    hostname: str | None,
    numa_node: int | None,
    numa_policy: str | None,
    handle_types: Sequence[str],
    project: str | None,
    limit: int,
    form: str,
) -> None:
    """Show where a profile fits, and why not elsewhere."""
    client = connect()
    with suggest_profile(client, profile), suggest_host(client, hostname):
        found = client.explain(
            profile,
            hostname=hostname,
            numa_node=numa_node,
            numa_policy=numa_policy,
            handle_types=handle_types,
            project_id=project,
            limit=limit,
        )
    if form == "json":
        print_json(found)
        return
    if found.candidates:
        say(f"{found.device_profile_name} fits. The best hosts:")
        rows = (
            (
                host.hostname,
                f"{host.score:.2f}" if host.score >= 0.01 else "<0.01",
                unit["group"],
                unit["deployable_name"],
                *_product_and_offer(unit),
                unit["position"],
                unit["numa_node"],
                "yes" if unit["programs"] else "no",
            )
            for host in found.candidates
            for unit in host.units
        )
        headings = ["Host", "Score", "Group", "Deployable", "Product", "Offer"]
        print_table([*headings, "Position", "NUMA", "Programs"], rows, optional=["Product"])
    else:
        say(f"{found.device_profile_name} fits nowhere now: {found.summary}.")
    for group in found.groups:
        room = f"{group['room']} of the deployables, each taken alone"
        say("", f"Group {group['group']} has room on {room}.")
        if group["offered"].keys() - {"blank"}:
            states = (f"{n} {OFFERED.get(state, state)}" for state, n in group["offered"].items())
            say(f"  Of those: {', '.join(states)}")
        for reason in group["reasons"]:
            examples = f" (such as {', '.join(reason['examples'])})" if reason["examples"] else ""
            say(f"  {reason['message']}{examples}")


def _product_and_offer(unit: Mapping[str, Any]) -> tuple[str | None, str]:
    """Return a unit's product, unless its offer has the same name, and its offer."""
    # An older service sends neither name.
    product, offer = unit.get("product_name"), unit.get("display_name", unit["offer"])
    return None if product == offer else product, offer
