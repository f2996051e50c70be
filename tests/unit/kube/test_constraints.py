"""Narrowing a claim to the cards that meet its constraints."""

from types import SimpleNamespace

from accel.kube.demand.constraints import Constraint, Need, narrow


def group(node, scheduler, free):
    offer = SimpleNamespace(free=free, total=7, partitioning="none")
    card = SimpleNamespace(uuid=node, unavailable=None, scheduler=scheduler, possible=[offer])
    return SimpleNamespace(
        name=node, deployable=card, offer=offer, attributes={"numaNode": node}, is_open=False
    )


def test_the_free_part_of_a_card_that_nova_uses_is_passed_over():
    used, idle = group("0", "nova", free=5), group("1", "nova", free=7)
    found = narrow({"gpus": Need(2, [used, idle])}, [Constraint("numaNode", ["gpus"])])
    assert found == {"gpus": Need(2, [idle])}
