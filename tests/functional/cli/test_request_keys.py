"""`accel profile create` with counts, models, memory and affinity."""

from contextlib import ExitStack

import pytest

from tests.support.commands import completed, invoke
from tests.support.guests import Served
from tests.support.nvidia import gpu, running

TRAIN = {"resources:PGPU": "4", "accel:model": "H100,A100", "accel:affinity": "nvlink"}
CARD, NIC = {"resources:PGPU": "1"}, {"resources:CUSTOM_PCI": "1"}
PAIRED = {"accel:count": "8", "accel:affinity": "numa"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with running(tmp_path_factory.mktemp("rig"), gpu("a100")) as rig, ExitStack() as stack:
        yield Served(rig, stack)


@pytest.fixture
def accel(served):
    yield lambda line, status=0, input=None: invoke(
        line, status, env={"ACCEL_URL": served.url}, input=input
    )
    for each in served.client.profiles():
        served.client.delete_profile(each.name)


@pytest.mark.parametrize(
    ("words", "groups"),
    [
        ("--resource PGPU=4 --model H100,A100 --affinity NVLink", [TRAIN]),
        ("--resource PGPU=4 --model H100 --model A100 --affinity nvlink", [TRAIN]),
        ("resources:PGPU=4,accel:model=H100,A100,accel:affinity=nvlink", [TRAIN]),
        ("accel:affinity=nvlink,resources:PGPU=4,accel:model=H100,A100,", [TRAIN]),
        ("--min-memory 20G", [{"resources:GPU": "1", "accel:min_memory": "20G"}]),
        ("--model A100 --count 2", [{**CARD, "accel:model": "A100", "accel:count": "2"}]),
        (
            "resources:PGPU=1 resources:CUSTOM_PCI=1 --count 8 --affinity numa",
            [CARD | PAIRED, NIC | PAIRED],
        ),
    ],
)
def test_flags_and_groups(accel, served, words, groups):
    accel(f"profile create p {words}")
    assert served.client.profile("p").groups == groups


@pytest.mark.parametrize("models", ["H100,A100", "[H100, A100]", "\n  - H100\n  - 'A100'"])
def test_a_file_may_list_the_models(accel, served, models):
    text = f"resources:PGPU: 4\naccel:affinity: nvlink\naccel:model: {models}"
    accel("profile create p -f -", input=text)
    assert served.client.profile("p").groups == [TRAIN]


@pytest.mark.parametrize(
    ("words", "file", "says"),
    [
        ("--min-memory 20GB", None, "not '20GB'. Did you mean 20G?\n"),
        ("--resource PGPU=2 --affinity nvlnk", None, "Did you mean nvlink?\n"),
        ("resources:PGPU=1,accel:count=2 --count 4", None, "--count contradicts accel:count=2"),
        ("-f -", "resources:GPU: 1\naccel:min_memory: 20", "line 2: groups[0]['accel:min_memory']"),
        ("-f -", "resources:GPU: 1\naccel:model: []", "one or more names"),
        ("-f -", "{resources:GPU: 1, accel:model: H100,A100}", "write a list as in [H100, A100]"),
    ],
)
def test_a_mistake_is_refused_with_what_to_write(accel, words, file, says):
    assert says in accel(f"profile create p {words}", 1, input=file)


def test_a_model_that_the_fleet_lacks_gets_a_warning(accel):
    said = accel("profile create p --model A10,A100")
    assert "no device is of the model A10. The fleet has NVIDIA A100-SXM4-40GB." in said
    assert "no device is of the model A10." in accel("quota set p cards:A10=1 cards:A100=1")
    assert said.count("Warning") == 1


def test_an_affinity_that_ties_nothing_together_gets_a_warning(accel):
    groups = "resources:PGPU=1,accel:affinity=switch resources:CUSTOM_PCI=1"
    assert "only one unit of p has accel:affinity=switch" in accel(f"profile create p {groups}")
    assert "Warning" not in accel(f"profile create q {groups} --affinity switch")


def test_models_and_affinities_are_completed(served):
    env = {"ACCEL_URL": served.url}
    assert completed("profile create p --model A", env) == ["A100"]
    assert completed("profile create p --affinity n", env) == ["nvlink", "numa"]
