"""A weigher for nova-scheduler. It runs in Nova's environment, and imports nothing else of accel.

[filter_scheduler]
weight_classes = nova.scheduler.weights.all_weighers,accel.openstack.weigher.AcceleratorWeigher

With the default multiplier, a programming costs 27, where the RAM weigher's whole range is 1.
Opening an idle card costs about 6, and up to 2 more for each idle card of its host. All the servers
of one request are weighed by the scores from before the first was placed. For a profile whose cards
accel has marked, each host has one candidate, so the weigher only chooses the host.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

from keystoneauth1 import exceptions
from nova import service_auth, utils
from nova.accelerator import cyborg
from nova.scheduler import utils as scheduler_utils
from nova.scheduler import weights
from oslo_config import cfg
from oslo_log import log

LOG = log.getLogger(__name__)

# What POST /v2/candidates takes.
MAX_ALLOCATIONS = 1000
MAX_PROVIDERS = 8000

OPTIONS = [
    cfg.FloatOpt(
        "weight_multiplier",
        default=30.0,
        help="Aggregate metadata `accel_weight_multiplier` overrides it.",
    ),
    cfg.FloatOpt("timeout", default=2.0, min=0.01, help="Seconds to wait for accel's answer."),
    cfg.IntOpt(
        "retry_after",
        default=30,
        min=0,
        help="Seconds for which accel is not asked, after it has failed to answer.",
    ),
]

Allocation = tuple[str, ...]
"""A provider for each group of the request's profiles."""
Profile = tuple[str, str | None]
"""Its name, and the port that names it."""


class AcceleratorWeigher(weights.BaseHostWeigher):  # type: ignore[misc]
    """Weighs each host by accel's score for the allocation that Nova would claim on it."""

    # Without these, Nova would stretch the least difference over the whole range.
    minval, maxval = 0, 1

    def __init__(self) -> None:
        cfg.CONF.register_opts(OPTIONS, "accel")
        self._ask_after = 0.0

    def weight_multiplier(self, host_state: Any) -> float:
        usual = cfg.CONF.accel.weight_multiplier
        name = "accel_weight_multiplier"
        return float(scheduler_utils.get_weight_multiplier(host_state, name, usual))

    def weigh_objects(self, weighed_obj_list: Sequence[Any], spec: Any) -> list[float]:
        """Return a weight for each host. If accel cannot be asked, all are 0."""
        hosts = [each.obj for each in weighed_obj_list]
        try:
            # Nova weighs again for each server of a request, and for their alternate hosts.
            if "_accel_scores" not in vars(spec):
                spec._accel_scores = {}
                spec._accel_scores = self._fetch_scores(hosts, spec)
            return [self._weigh_object(host, spec) for host in hosts]
        except Exception as error:  # Whatever it is, it must not cost a server its host.
            # Escaped, as it may quote the name of a profile.
            LOG.warning("Scheduling without accel's ranking: %s", repr(str(error))[1:-1])
            return [0] * len(hosts)

    def _weigh_object(self, host: Any, spec: Any) -> float:
        """Return the score of the host's first allocation candidate, with the best put first.

        Despite its underscore, this is the abstract method that Nova's weighers implement.
        """
        scores: dict[Allocation, float] = spec._accel_scores
        if not scores or not host.allocation_candidates:
            return 0
        profiles = _profiles(spec)

        def score(candidate: Any) -> float:
            return scores.get(_allocation(candidate, profiles), 0)

        # Nova claims a host's first candidate, so that has to be the one that earned the weight.
        # It never drops a used one, so several servers would all be sent to the fullest card.
        if spec.num_instances == 1:
            host.allocation_candidates.sort(key=score, reverse=True)
        return score(host.allocation_candidates[0])

    def _fetch_scores(self, hosts: Sequence[Any], spec: Any) -> dict[Allocation, float]:
        """Return accel's score for each of the hosts' allocation candidates."""
        profiles = _profiles(spec)
        if not profiles or time.monotonic() < self._ask_after:
            return {}
        allocations = _allocations(hosts, profiles)
        if not allocations:
            return {}
        # With the user's token, accel finds the same private bitstreams as it will for the bind.
        auth = _auth_plugin(spec.obj_context)
        body = {"device_profile_names": [name for name, _ in profiles], "allocations": allocations}
        try:
            reply = utils.get_ksa_adapter("accelerator", ksa_auth=auth).post(
                "/candidates",
                json=body,
                timeout=cfg.CONF.accel.timeout,
                connect_retries=0,
                status_code_retries=0,
                raise_exc=True,
            )
        except (exceptions.ConnectionError, exceptions.HttpServerError):
            self._ask_after = time.monotonic() + cfg.CONF.accel.retry_after
            raise
        return dict(zip(allocations, map(float, reply.json()["scores"]), strict=True))


def _auth_plugin(context: Any) -> Any:
    """Return the user's token with Nova's service token. Nova 33 renamed the function."""
    renamed = getattr(service_auth, "get_service_user_token_auth_plugin", None)
    return (renamed or service_auth.get_auth_plugin)(context)


def _profiles(spec: Any) -> list[Profile]:
    """Return the device profiles that a request's flavor and ports name."""
    flavors = [(spec.flavor.extra_specs.get("accel:device_profile"), None)]
    ports = spec.requested_networks if "requested_networks" in spec else None
    named = [(p.device_profile, p.port_id) for p in ports or () if "device_profile" in p]
    return [(name, port) for name, port in (*flavors, *named) if name]


def _allocations(hosts: Sequence[Any], profiles: Sequence[Profile]) -> list[Allocation]:
    """Return the hosts' distinct allocations. Of too many, keep each host's first ones."""
    turns = itertools.zip_longest(*(host.allocation_candidates for host in hosts))
    found = dict.fromkeys(_allocation(each, profiles) for turn in turns for each in turn if each)
    groups = len(next(iter(found), ()))
    return list(found)[: min(MAX_ALLOCATIONS, MAX_PROVIDERS // groups)] if groups else []


def _allocation(candidate: Any, profiles: Sequence[Profile]) -> Allocation:
    """Return the provider that a Placement candidate gives each group of the profiles."""

    def providers(port: str | None) -> Iterator[str]:
        for group in itertools.count():
            found = candidate["mappings"].get(
                cyborg.get_device_profile_group_requester_id(group, port)
            )
            if not found:
                return
            yield found[0]

    return tuple(provider for _, port in profiles for provider in providers(port))
