"""The real watcher, on a made-up /proc and /sys. tests/kernel has real interrupts."""

from dataclasses import replace

import pytest

from accel.hypervisor import HypervisorError, irq_steering, irq_watcher, load
from tests.support.api import eventually
from tests.support.vans import cpuset_van, function_van

CARD = "0000:03:00.1"


class Host:
    def __init__(self, root):
        self.root, self.rules = root, root / irq_steering.RULES
        self.write("sys/devices/system/node/node1/cpulist", "4-7,12-15\n")
        self.write(f"sys/bus/pci/devices/{CARD}/irq", "16\n")
        self.write("proc/irq/default_smp_affinity", "ffff\n")

    def write(self, name, text=""):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def request_irq(self, number, *handlers):
        self.write(f"proc/irq/{number}/smp_affinity_list", "0-15\n")
        for name in handlers:
            (self.root / f"proc/irq/{number}/{name}").mkdir()
        if number != 16:
            self.write(f"sys/bus/pci/devices/{CARD}/msi_irqs/{number}")

    def cpus(self, number):
        return (self.root / f"proc/irq/{number}/smp_affinity_list").read_text().strip()

    def watched(self):
        with open(self.rules / "lock", "w") as lock:
            return not irq_watcher.try_lock(lock.fileno())


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(irq_steering, "ROOT", tmp_path)
    yield (made := Host(tmp_path))
    for rule in made.rules.glob("*.json"):
        rule.unlink()


@pytest.fixture
def van():
    return replace(function_van(CARD), numa_node=1)


def test_irqs_that_come_later_are_steered_until_the_van_is_detached(host, van):
    host.request_irq(16, f"vfio-intx({CARD})", "i801_smbus")
    host.request_irq(40, f"vfio-msix[0]({CARD})")

    irq_steering.steer([(CARD, van)], [van], None)

    assert host.cpus(40) == "4-7,12-15"
    host.request_irq(41, "nvme0q1")
    host.request_irq(42, f"vfio-msix[1]({CARD})")
    eventually(lambda: host.cpus(42) == "4-7,12-15")
    assert (host.cpus(16), host.cpus(41), host.watched()) == ("0-15", "0-15", True)
    irq_steering.stop(van)
    eventually(lambda: not host.watched())


@pytest.mark.parametrize(
    ("node", "own", "steered"),
    [(1, {2, 3, 4, 5}, "4-5"), (1, {2, 3}, "2-3"), (None, {2, 4}, "2,4"), (None, None, "0-15")],
)
def test_of_the_instances_cpus_those_on_the_devices_node_come_first(host, van, node, own, steered):
    host.request_irq(16, f"vfio-intx({CARD})")
    irq_steering.steer([(CARD, replace(van, numa_node=node))], [van], own)
    assert host.cpus(16) == steered


def test_a_rule_ends_with_its_cpus_and_is_not_left_to_the_next_owner(host, van):
    cpus = cpuset_van("4")
    for end in (
        lambda: irq_steering.stop(cpus),
        lambda: irq_steering.drop_stale(CARD, function_van(CARD)),
    ):
        irq_steering.steer([(CARD, van)], [van, cpus], {4})
        irq_steering.drop_stale(CARD, van)
        assert list(irq_watcher.read_rules(host.rules)) == [CARD]
        end()
        assert not irq_watcher.read_rules(host.rules)


@pytest.mark.parametrize(
    ("settings", "local", "kept"),
    [({}, True, True), ({"irqs": "off"}, True, False), ({}, False, True)],
)
def test_another_attach_keeps_a_rule_unless_it_turns_it_off(
    host, van, monkeypatch, settings, local, kept
):
    irq_steering.steer([(CARD, van)], [van], None)
    plugin = load("libvirt", **settings)
    monkeypatch.setattr(plugin, "_check_guest", lambda guest, vans: None)
    monkeypatch.setattr(plugin, "_is_local", lambda: local)

    # Another host has a function at the same address.
    plugin.after_attach("vm", [van if local else function_van(CARD)])

    assert bool(irq_watcher.read_rules(host.rules)) == kept


def test_a_caller_who_may_not_steer_is_told_so(host, van):
    (host.root / "proc/irq/default_smp_affinity").unlink()
    with pytest.raises(HypervisorError, match=r"cannot be steered .* as root .* or set irqs=off"):
        irq_steering.steer([(CARD, van)], [van], None)
    assert not host.rules.exists()
