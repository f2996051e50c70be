"""The variants of a request, against trying every choice of offers."""

import itertools
import random

from accel.errors import OverQuota
from accel.model.profiles import Request
from accel.model.sharing.allowance import Allowance
from accel.model.sharing.holdings import Holdings
from accel.model.sharing.quota import Quota, Units
from accel.model.sharing.quota_variants import list_variants

FORMS = [("PGPU", 1), ("CUSTOM_MIG", 1 / 7), ("CUSTOM_MIG", 3 / 7), ("VGPU", 0.5)]
OFFERS = {
    (model, f"{name} {share}"): Units(name, model, share)
    for model in ("H100", "A100")
    for name, share in FORMS
}
KEYS = ["cards", "cards:H100", "cards:A100", "GPU", "PGPU", "VGPU", "CUSTOM_MIG"]


def is_within(allowance, chosen):
    try:
        allowance.require([OFFERS[each] for each in chosen])
    except OverQuota:
        return False
    return True


def test_the_variants_permit_exactly_the_choices_that_are_within_the_quota():
    rng, narrowed = random.Random(1), 0
    for _ in range(300):
        quota = Quota({key: rng.randint(0, 3) for key in rng.sample(KEYS, rng.randint(1, 3))})
        held = Holdings(rng.choices(list(OFFERS.values()), k=rng.randint(0, 2)))
        allowance = Allowance("p", quota, held, self_service=rng.random() < 0.2)
        requests = [Request("GPU", owner=rng.choice("aab")) for _ in range(rng.randint(1, 3))]
        offers = {r: dict(rng.sample(list(OFFERS.items()), 3)) for r in dict.fromkeys(requests)}

        def unordered(chosen, requests=requests):
            return tuple(sorted(zip((each.owner for each in requests), chosen, strict=True)))

        try:
            variants = list(list_variants([[each] for each in requests], offers, allowance))
        except OverQuota as error:
            variants, reasons = [], error.reasons
        else:
            reasons = None
        assert reasons != ()
        permitted = {
            unordered(chosen)
            for groups in variants
            for chosen in itertools.product(*(r.permitted or offers[r] for (r,) in groups))
        }
        every = itertools.product(*(offers[each] for each in requests))
        assert permitted == {unordered(each) for each in every if is_within(allowance, each)}
        narrowed += len(variants) > 1

    assert narrowed > 10
