"""The client's types can hold whatever the API's reply models allow."""

import dataclasses
from collections import ChainMap
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import pytest
from typing_extensions import get_type_hints as get_field_types
from typing_extensions import is_typeddict

from accel.api import replies
from accel.api.controllers.sharing import queue, quotas, tokens, usage
from accel.client import kube_supply, types

CLIENT_TYPES = [
    each
    for module in (types, kube_supply)
    for each in vars(module).values()
    if dataclasses.is_dataclass(each)
    and each.__module__ == module.__name__
    and each is not kube_supply.SupplyDemand  # A request.
    and each not in (types.FleetMap, types.UsageReport)  # The client joins their pages.
]
REPLIES = ChainMap(*map(vars, (replies, queue, quotas, tokens, usage)))
REPLY_NAMES = {types.HostMap: "FleetHost", types.Quota: "CheckedQuota"}
SET_BY_THE_CLIENT = {(types.Finding, "repaired")}
# The client asks for microversion 2.3.
ALWAYS_SENT_TO_THE_CLIENT = {(types.Device, "status")}


def find_mismatches(client_type, reply_type):
    sent, held = get_field_types(reply_type), get_type_hints(client_type)
    for field in dataclasses.fields(client_type):
        name = field.name
        required = field.default is field.default_factory is dataclasses.MISSING
        if (client_type, name) in SET_BY_THE_CLIENT:
            continue
        if name not in sent:
            yield f"{name} is never sent"
        elif not can_hold(held[name], sent[name]):
            yield f"{name} is {held[name]}, but is sent as {sent[name]}"
        elif required and not is_always_sent(client_type, reply_type, name):
            yield f"{name} is required, but is not always sent"


def is_always_sent(client_type, reply_type, name):
    return name in reply_type.__required_keys__ or (client_type, name) in ALWAYS_SENT_TO_THE_CLIENT


def can_hold(held, sent):
    if held is Any:
        return True
    if get_origin(sent) in (Union, UnionType):
        return all(can_hold(held, each) for each in get_args(sent))
    if get_origin(sent) is Literal:
        return all(can_hold(held, type(each)) for each in get_args(sent))
    if get_origin(held) in (Union, UnionType):
        return any(can_hold(each, sent) for each in get_args(held))
    if dataclasses.is_dataclass(held):
        return is_typeddict(sent) and not any(find_mismatches(held, sent))
    if get_origin(held) is Mapping and is_typeddict(sent):
        return all(can_hold(get_args(held)[1], each) for each in get_field_types(sent).values())
    if get_origin(held) in (Mapping, Sequence):
        same_container = issubclass(get_origin(sent) or object, get_origin(held))
        return same_container and all(map(can_hold, get_args(held), get_args(sent)))
    return isinstance(sent, type) and issubclass(sent, held)


@pytest.mark.parametrize("client_type", CLIENT_TYPES)
def test_a_type_matches_the_reply_of_its_name(client_type):
    reply_type = REPLIES[REPLY_NAMES.get(client_type, client_type.__name__)]
    assert list(find_mismatches(client_type, reply_type)) == []


def test_a_type_that_has_drifted_is_noticed():
    @dataclasses.dataclass
    class Unit:
        offer: int
        position: str
        van_uuid: str
        colour: str = ""

    found = [each.split()[0] for each in find_mismatches(Unit, replies.FleetUnit)]
    assert found == ["offer", "position", "van_uuid", "colour"]
