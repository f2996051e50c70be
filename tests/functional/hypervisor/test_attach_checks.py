"""An attach that NVIDIA's CDI specification would stop is refused before anything is bound."""

from contextlib import ExitStack

import pytest

from accel import hypervisor
from accel.sim.cards.nvidia import NvidiaGpu
from tests.support.api import new_uuid
from tests.support.guests import Served
from tests.support.nvidia import CARD, CONTAINER, WHOLE, card_of, mig, running


@pytest.fixture
def served(tmp_path):
    with running(tmp_path, NvidiaGpu(address=CARD, model="h100")) as rig, ExitStack() as stack:
        yield rig, Served(rig, stack).client


def attach(served, tmp_path, group):
    rig, client = served
    settings = {"nvidia_spec": str(tmp_path / "nvidia.yaml"), "sysfs": str(tmp_path)}
    plugin = hypervisor.load("cdi", str(tmp_path / "cdi"), **settings)
    owner = hypervisor.Instance(client, new_uuid(), plugin, hostname="one")
    owner.attach("web", profile=rig.api.profile(group))


@pytest.mark.parametrize("group", [CONTAINER, mig("3G_40GB")], ids=["whole", "mig"])
@pytest.mark.parametrize(("text", "why"), [(None, "no CDI specification"), ("- a", "malformed")])
def test_nothing_is_bound_without_a_usable_specification(served, tmp_path, group, text, why):
    rig = served[0]
    if text:
        (tmp_path / "nvidia.yaml").write_text(text)
    before = card_of(rig)
    with pytest.raises(hypervisor.HypervisorError, match=why):
        attach(served, tmp_path, group)
    assert rig.api.all("vans", "state=Preparing,Ready,Releasing,Released") == []
    assert card_of(rig) == before


def test_a_card_on_vfio_needs_no_specification(served, tmp_path):
    (card := tmp_path / "bus/pci/devices" / CARD).mkdir(parents=True)
    (card / "iommu_group").symlink_to("7")
    attach(served, tmp_path, WHOLE)
    assert "/dev/vfio/7" in (tmp_path / "cdi/accel.local-web.json").read_text()


def test_a_caller_who_may_not_ask_for_candidates_is_refused_after_the_bind(tmp_path):
    (tmp_path / "policy.yaml").write_text('"accel:candidate:get_all": "!"')
    config = f"[oslo_policy]\npolicy_file = {tmp_path}/policy.yaml\n"
    card = NvidiaGpu(address=CARD, model="h100")
    with running(tmp_path, card, config=config) as rig, ExitStack() as stack:
        with pytest.raises(hypervisor.HypervisorError, match="no CDI specification"):
            attach((rig, Served(rig, stack).client), tmp_path, CONTAINER)
        assert len(rig.api.all("vans", "state=Releasing,Released")) == 1
