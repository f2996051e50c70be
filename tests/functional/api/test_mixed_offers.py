"""A group may take its units from several offers of one deployable."""

from contextlib import closing

from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from tests.support import fleet
from tests.support.rig import Rig

CONFIG = """[agent]
enabled_drivers = pci_driver
[pci]
device_spec = {"vendor_id": "1234"}
"""


def test_every_host_is_found_although_no_offer_has_room_for_the_group_by_itself(tmp_path):
    hosts = {f"host{number}" for number in range(6)}
    functions = [
        PlainCard(address=f"0000:3b:00.{n}", product=f"11e{n}", group="card") for n in (0, 1)
    ]
    with closing(Rig(tmp_path, config=CONFIG)) as rig:
        for host in hosts:
            rig.start_agent(host, Machine(plain=functions))

        assert {rig.bind({"resources:CUSTOM_PCI": "2"})["hostname"] for _ in hosts} == hosts


def test_such_a_host_is_found_behind_many_whose_units_are_on_separate_deployables(tmp_path):
    apart = [PlainCard(address=f"0000:3{n}:00.0", product=f"11e{n}") for n in (0, 1)]
    together = [PlainCard(address=f"0000:3b:00.{n}", product=f"11e{n}", group="g") for n in (0, 1)]
    with closing(Rig(tmp_path, config=CONFIG)) as rig:
        rig.start_agent("apart", Machine(plain=apart))
        fleet.copy(rig, 100)
        rig.start_agent("last", Machine(plain=together))

        assert rig.bind({"resources:CUSTOM_PCI": "2"})["hostname"] == "last"
