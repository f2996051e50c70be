"""The tests that every driver must pass, for pytest. The names in `__all__` are public.

Subclass Conformance in a class whose name starts with Test, and provide a `bench` fixture.
"""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path

from oslo_config import cfg

from accel.drivers.contract.driver import Driver, InUse, partition_holding
from accel.drivers.host_access import identity
from accel.model import device_validation
from accel.model.handles import MDEV, PciAddress, is_shared
from accel.model.hardware import (
    Deployable,
    Device,
    Holding,
    Identity,
    Image,
    Offer,
    Place,
    Tenure,
    Unit,
)
from accel.model.profiles import CUSTOM_NAME, STANDARD_CLASSES, Request
from accel.model.scheduling import fit
from accel.model.topology import Partitioning

__all__ = ["Bench", "Conformance"]


@dataclass
class Bench:
    """The test setup: a driver with one idle device."""

    driver: Driver
    address: str
    _: KW_ONLY
    hold: Callable[[Unit], AbstractContextManager[object]] | None = None
    """Opens a prepared unit as a guest would. None if nothing can hold the driver's units."""
    snapshot: Callable[[], object] | None = None
    """Returns the hardware's state, to check that a call has not changed it."""
    images: Mapping[Image, Path] = field(default_factory=dict)
    """Bitstreams, for a device that loads them."""
    most_units: int = 64
    """How many units of one offer a test may prepare, on hardware where that is slow."""
    substitutes: Sequence[Callable[[], AbstractContextManager[object]]] = ()
    """Each puts other hardware at the address for a while, such as a card with another serial."""

    @classmethod
    def on_this_machine(cls, driver: type[Driver], *config_files: str) -> "Bench":
        """Return a bench for the first real device that the driver finds.

        The tests will change that device, as root.
        """
        from accel.drivers import linux, privileged

        privileged.use_own_helper()
        conf, host = cfg.ConfigOpts(), linux.LinuxHost()
        conf.register_opt(cfg.StrOpt("host", default="conformance"))
        for section, options in driver.options.items():
            conf.register_opts(options, section)
        conf([], default_config_files=list(config_files), default_config_dirs=[])
        made = driver(host, conf)
        assert made.scan(), "the driver finds no device here"
        return cls(made, made.scan()[0], hold=_open_group)


def _open_group(unit: Unit) -> AbstractContextManager[object]:
    """Open the unit's VFIO group as a guest would, which marks the device as in use."""
    assert unit.handle is not None
    device = f"mdev/devices/{unit.uuid}"
    if unit.handle.type != MDEV:
        device = f"pci/devices/{PciAddress.of(unit.handle.info)}"
    return open(f"/dev/vfio/{Path('/sys/bus', device, 'iommu_group').readlink().name}", "r+b", 0)


class _FakeAgent:
    """Calls the driver in the order that the agent does, and keeps track of the units."""

    def __init__(self, bench: Bench) -> None:
        self.bench, self.driver, self.address = bench, bench.driver, bench.address
        self.units: list[Unit] = []
        self._last: Device | None = None

    def inspect(self, *, forgetful: bool = False) -> Device:
        """Describe the device. With `forgetful`, the driver is not told of our units."""
        ours = () if forgetful else self.units
        self._last = device = self.driver.inspect(self.address, ours, self._last)
        active = [partition_holding(unit.partition.name) for unit in ours if unit.partition]
        parts = (
            replace(part, foreign=tuple(each for each in part.foreign if each not in active))
            for part in device.deployables
        )
        return replace(device, deployables=tuple(parts))

    def why_other_card(self, known: Identity) -> str | None:
        """Return why the agent would take the device for a card other than `known`, or None."""
        host, address = self.driver.host, self.address
        if why := identity.why_different(address, known, identity.read_pci_ids(host, address)):
            return why
        device = self.driver.inspect(address, self.units, self._last)
        return identity.why_different(address, known, identity.identify_device(host, device))

    def offers(self) -> list[tuple[Deployable, Offer]]:
        """Return each of the device's offers, with its deployable."""
        return [(part, offer) for part in self.inspect().deployables for offer in part.offers]

    def place(self, part: Deployable, offer: Offer) -> Unit | None:
        """Return a new unit of the offer, not yet prepared, or None if there is no room."""
        held = [
            Holding(u.uuid, u.place, Tenure.OWNED) for u in self.units if u.deployable == part.name
        ]
        images = tuple(self.bench.images) if offer.interface else ()
        request = Request(
            offer.resource_class, images=images, owner="conformance", offer=offer.name
        )
        place = fit.fit(replace(part, offers=(offer,)), held, request)
        if not isinstance(place, Place):
            return None
        unit = Unit(uuid=str(uuid.uuid4()), deployable=part.name, place=place)
        if offer.partitioning is Partitioning.NONE:
            return unit
        alone = (each for each in self.inspect().partitions if each.members == (self.address,))
        return replace(unit, partition=next(alone, None))

    def prepare(self, unit: Unit | None) -> Unit:
        """Load the unit's bitstream if need be, prepare it, and return it with its handle."""
        assert unit is not None, "an idle device must have room for each of its offers"
        image = unit.place.image
        if image and not any(other.deployable == unit.deployable for other in self.units):
            self.driver.load(self.address, unit.deployable, image, self.bench.images[image])
            assert self.driver.runs(self.address, unit.deployable, image)
        if unit.partition:
            is_active = any(other.partition == unit.partition for other in self.units)
            self.driver.activate_partition(unit.partition, ours=is_active)
            self.driver.activate_partition(unit.partition, ours=True)  # As after a crash.
        self.units.append(unit)
        self.units[-1] = replace(unit, handle=self.driver.prepare(self.address, unit))
        return self.units[-1]

    def release(self, unit: Unit) -> None:
        others = [other for other in self.units if other.uuid != unit.uuid]
        if unit.partition and all(other.partition != unit.partition for other in others):
            self.driver.deactivate_partition(unit.partition)
        self.driver.release(self.address, unit)
        self.units = others

    def each_offer(self) -> Iterator[tuple[Deployable, Offer]]:
        """Yield each offer. After each, release all units and assert that the room is back."""
        before = self.offers()
        assert before, "the device offers nothing"
        for part, offer in before:
            try:
                yield part, offer
            finally:
                for unit in reversed(self.units):
                    self.release(unit)
            after = self.offers()
            assert [(p.name, o.name, fit.free_units(p, (), o)) for p, o in after] == [
                (p.name, o.name, fit.free_units(p, (), o)) for p, o in before
            ]

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Assert that the block leaves the hardware as it was."""
        look = self.bench.snapshot or self.inspect
        before = look()
        yield
        assert look() == before


class Conformance:
    """The conformance tests. Later versions of accel may add more."""

    def test_discovery_finds_the_device_and_changes_nothing(self, bench: Bench) -> None:
        agent = _FakeAgent(bench)
        with agent.unchanged():
            assert bench.address in bench.driver.scan()
            assert agent.inspect() == agent.inspect()
            assert agent.inspect().address == bench.address

    def test_offers_are_what_placement_and_fit_can_take(self, bench: Bench) -> None:
        offers, device = _FakeAgent(bench).offers(), _FakeAgent(bench).inspect()
        assert device_validation.find_device_error(device) is None
        assert device_validation.without_malformed_offers(device) == device
        assert len({(part.name, offer.name) for part, offer in offers}) == len(offers)
        for part, offer in offers:
            assert offer.resource_class in STANDARD_CLASSES or CUSTOM_NAME.fullmatch(
                offer.resource_class
            )
            assert all(CUSTOM_NAME.fullmatch(t) or t == "OWNER_CYBORG" for t in offer.traits)
            assert offer.positions or offer.draws, f"nothing limits {offer.name}"
            assert all(amount > 0 for amount in offer.draws.values())
            assert fit.total_units(part, offer) > 0
            assert not part.foreign

    def test_links_and_partitions_are_the_same_while_the_device_is_in_use(
        self, bench: Bench
    ) -> None:
        agent = _FakeAgent(bench)
        idle = agent.inspect().location
        for part, offer in agent.each_offer():
            agent.prepare(agent.place(part, offer))
            assert agent.inspect().location == idle, "keep from `last` what a busy device hides"
        assert agent.inspect().location == idle

    def test_each_member_of_a_partition_states_it(self, bench: Bench) -> None:
        partitions = _FakeAgent(bench).inspect().partitions
        members = {member for each in partitions for member in each.members}
        for address in members.intersection(bench.driver.scan()):
            stated = bench.driver.inspect(address, (), None).partitions
            assert all(each in stated for each in partitions if address in each.members)

    def test_every_step_can_be_repeated(self, bench: Bench) -> None:
        agent = _FakeAgent(bench)
        for part, offer in agent.each_offer():
            unit = agent.prepare(agent.place(part, offer))
            assert unit.handle is not None
            assert unit.handle.type == offer.handle_type
            # A crash before the journal was written repeats the call without the handle.
            assert bench.driver.prepare(bench.address, replace(unit, handle=None)) == unit.handle
            with agent.unchanged():
                assert bench.driver.verify(bench.address, unit)
            agent.release(unit)
            agent.release(unit)
            # A card that stays on its host driver shows no trace of a unit.
            leaves_trace = bench.hold is not None and not offer.for_container
            assert not (leaves_trace and bench.driver.verify(bench.address, unit))

    def test_the_card_is_recognized_in_use_and_other_hardware_is_not(self, bench: Bench) -> None:
        agent = _FakeAgent(bench)
        known = identity.identify_device(bench.driver.host, agent.inspect())
        assert known.products, f"{bench.address} is a PCI address, but nothing is there"
        for part, offer in agent.each_offer():
            unit = agent.prepare(agent.place(part, offer))
            # The agent allows for a bitstream that brings PCI ids of its own.
            if unit.place.image:
                known = identity.merge(
                    known, identity.read_pci_ids(bench.driver.host, bench.address)
                )
            assert agent.why_other_card(known) is None
            expected = identity.expected_for_unit(bench.address, replace(unit, identity=known))
            assert identity.why_different(bench.address, expected, known) is None
            for substitute in bench.substitutes:
                with substitute():
                    before = bench.snapshot and bench.snapshot()
                    assert agent.why_other_card(expected), (
                        "other hardware passes for the unit's card"
                    )
                    assert before == (bench.snapshot and bench.snapshot())
        assert agent.why_other_card(known) is None

    def test_a_unit_that_was_never_made_can_be_released(self, bench: Bench) -> None:
        agent = _FakeAgent(bench)
        for part, offer in agent.each_offer():
            unit = agent.place(part, offer)
            assert unit is not None
            agent.release(unit)

    def test_all_that_is_offered_can_be_had_and_a_release_spares_the_others(
        self, bench: Bench
    ) -> None:
        agent = _FakeAgent(bench)
        for part, offer in agent.each_offer():
            while len(agent.units) < bench.most_units and (unit := agent.place(part, offer)):
                agent.prepare(unit)
            handles = [unit.handle for unit in agent.units if unit.handle]
            own = [repr(handle) for handle in handles if not is_shared(handle.details)]
            assert offer.handle_type == MDEV or len(set(own)) == len(own)
            assert not any(each.foreign for each in agent.inspect().deployables)
            agent.release(agent.units[0])
            assert all(bench.driver.verify(bench.address, unit) for unit in agent.units)

    def test_a_unit_in_use_is_not_touched_and_is_foreign_to_a_stranger(self, bench: Bench) -> None:
        can_tell = type(bench.driver).require_unused is not Driver.require_unused
        agent = _FakeAgent(bench)
        for part, offer in agent.each_offer():
            unit = agent.prepare(agent.place(part, offer))
            if can_tell:
                with agent.unchanged():
                    bench.driver.require_unused(bench.address, unit)
            if bench.hold is None:
                assert bench.driver.verify(bench.address, unit)
                continue
            with bench.hold(unit), agent.unchanged():
                seen = agent.inspect(forgetful=True).deployable(part.name)
                assert seen is not None
                assert seen.foreign, "a unit that is not ours must count as foreign"
                _expect_in_use(bench.driver.release, bench.address, unit)
                if can_tell:
                    _expect_in_use(bench.driver.require_unused, bench.address, unit)
                if unit.partition:
                    _expect_in_use(bench.driver.deactivate_partition, unit.partition)
                if image := unit.place.image:
                    _expect_in_use(
                        bench.driver.load, bench.address, part.name, image, bench.images[image]
                    )
                assert bench.driver.verify(bench.address, unit)


def _expect_in_use(call: Callable[..., object], *arguments: object) -> None:
    """Assert that the call raises InUse."""
    try:
        call(*arguments)
    except InUse:
        return
    raise AssertionError(f"{call.__name__} went ahead while a guest held the unit")
