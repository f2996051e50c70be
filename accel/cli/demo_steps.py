"""The steps of `accel demo`: binds on a simulated HGX H100 server, through the public API."""

import json
import logging
import tempfile
import uuid
from pathlib import Path

import click
from oslo_config import cfg

from accel import hypervisor
from accel.cli import fleet_map
from accel.cli.output import print_offers, print_vans, say
from accel.client import BindError, Client
from accel.cmd import agent, all_in_one
from accel.cmd.service import simulation

MACHINE = "hgx-h100"
PROFILES = {
    "vm": [{"resources:PGPU": "1"}, {"resources:CUSTOM_PCI": "1"}],
    "cuda": [{"resources:PGPU": "1", "accel:attach_target": "container"}],
    "slice": [{"resources:CUSTOM_MIG": "1", "trait:CUSTOM_MIG_3G_40GB": "required"}],
    "whole": [{"resources:PGPU": "1"}],
}


def run() -> None:
    """Start a service on the simulated machine in a temporary directory, and run the steps."""
    logging.basicConfig(level=logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="accel-demo-") as directory:
        conf = cfg.ConfigOpts()
        all_in_one.configure(conf, Path(directory), port=0, machine=MACHINE)
        conf.set_override("host", "demo")
        with all_in_one.serve(conf) as service, Client(service.url, service.token) as client:
            _run_steps(client, agent.state_directory(conf) / simulation.TOOLKIT)


def _run_steps(client: Client, toolkit: Path) -> None:
    vm, container, small, latecomer = (str(uuid.uuid4()) for _ in range(4))
    say("The cards are simulated. The API, conductor, agent and drivers are the real ones.")
    _heading("Eight H100 and eight InfiniBand NICs. Each GPU can become any of these")
    gpus = (each for each in client.deployables() if len(each.offers) > 1)
    print_offers([min(gpus, key=lambda each: each.name)], traits=False)
    for name, groups in PROFILES.items():
        client.create_profile(name, groups)

    _heading("A whole GPU and a NIC for a VM, and their libvirt XML")
    client.bind(vm, "vm")
    print_vans(client.vans(vm))
    click.echo(hypervisor.Instance(client, vm, hypervisor.load("libvirt")).render())

    _heading("A GPU for a CUDA container, and what its CDI file gives it")
    client.bind(container, "cuda")
    print_vans(client.vans(container))
    _show_cdi(client, container, toolkit)

    _heading("A MIG slice, which is made on demand")
    client.bind(small, "slice")
    print_vans(client.vans(small))

    _heading("The fleet's map")
    fleet_map.show(client.fleet(), all_problems=True)

    _heading("Ask for the whole of the GPU that has the slice")
    (sliced,) = client.vans(small)
    try:
        client.bind(latecomer, "whole", deployable_uuid=sliced.deployable_uuid)
    except BindError as refusal:
        say(f"Refused: {refusal}")
    else:
        raise click.ClickException("A GPU that has a slice should not be handed out whole.")

    _heading("Release the slice, and ask again")
    client.release_instance(small)
    client.bind(latecomer, "whole", deployable_uuid=sliced.deployable_uuid)
    print_vans(client.vans(latecomer))
    say("", f"For a service that stays: accel serve --simulate --machine {MACHINE}")


def _show_cdi(client: Client, instance: str, toolkit: Path) -> None:
    """Print the device nodes, files and variables that CDI gives the instance's container."""
    # With `sysfs`, a real NVIDIA driver on this machine is not compared with the stand-in.
    settings = {"nvidia_spec": str(toolkit / "nvidia.yaml"), "sysfs": str(toolkit)}
    plugin = hypervisor.load("cdi", str(toolkit.with_name("cdi")), **settings)
    spec = json.loads(hypervisor.Instance(client, instance, plugin).render())
    edits = [spec["containerEdits"], *(each["containerEdits"] for each in spec["devices"])]
    nodes = dict.fromkeys(node["path"] for each in edits for node in each.get("deviceNodes", ()))
    files = (
        Path(mount["containerPath"]).name for each in edits for mount in each.get("mounts", ())
    )
    variables = (v for each in edits for v in each.get("env", ()) if v.startswith("NVIDIA_VISIBLE"))
    say(
        f"Nodes:        {' '.join(nodes)}",
        f"Driver files: {' '.join(files)} (stand-ins)",
        f"Environment:  {' '.join(variables)}",
    )


def _heading(title: str) -> None:
    click.secho(f"\n== {title}", bold=True)
