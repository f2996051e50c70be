"""The policy rules, and their enforcement.

Rules for Cyborg's routes have Cyborg's names, so that its policy files work.
"""

import functools
import time

from oslo_config import cfg
from oslo_log import log
from oslo_policy import opts, policy

from accel import spelling
from accel.api.auth import Identity
from accel.conf import loading

LOG = log.getLogger(__name__)

ADMIN = "rule:admin_api"
MANAGER = "rule:project_manager_or_admin"
MEMBER = "rule:project_member_or_service"
READER = "rule:project_reader_or_admin"
SERVICE = "rule:service_api or rule:admin_api"
ANYONE_IN_PROJECT = "rule:admin_or_owner"
EDIT_ATTRIBUTES = "rule:cyborg:attribute:create and rule:cyborg:attribute:delete"
ALL_PROJECTS = "accel:all_projects"
FORCE = "accel:force_release"
FOR_PROJECT = "accel:binding:for_project"
SELF_SERVICE = "accel:binding:self_service"

IN_PROJECT = "project_id:%(project_id)s"
BASE_RULES = {
    "admin_api": "role:admin",
    "service_api": "role:service",
    "project_admin_api": f"role:admin and {IN_PROJECT}",
    "project_manager_api": f"role:manager and {IN_PROJECT}",
    "project_member_api": f"role:member and {IN_PROJECT}",
    "project_reader_api": f"role:reader and {IN_PROJECT}",
    "project_manager_or_admin": "rule:project_manager_api or rule:admin_api",
    "project_member_or_admin": "rule:project_member_api or rule:admin_api",
    "project_member_or_service": "rule:project_member_or_admin or rule:service_api",
    "project_reader_or_admin": "rule:project_reader_api or rule:admin_api",
    # Older policy files refer to these.
    "allow": "@",
    "deny": "!",
    "is_admin": ADMIN,
    "admin_or_owner": f"is_admin:True or {IN_PROJECT}",
    "admin_or_user": "is_admin:True or user_id:%(user_id)s",
    "public_api": "is_public_api:True",
    "default": ANYONE_IN_PROJECT,
}

# Each rule's default, what `enforce_new_defaults = false` lets through as well, and its meaning.
RULES: dict[str, tuple[str, str | None, str]] = {
    ALL_PROJECTS: (ADMIN, None, "See and change the requests of every project"),
    FORCE: (ADMIN, None, "Release a request or a VAN without a service token"),
    "cyborg:device_profile:get_all": (
        f"{READER} or rule:service_api",
        ANYONE_IN_PROJECT,
        "List device profiles",
    ),
    "cyborg:device_profile:get_one": (
        f"{READER} or rule:service_api",
        ANYONE_IN_PROJECT,
        "Show a device profile",
    ),
    "cyborg:device_profile:create": (ADMIN, "rule:is_admin", "Create a device profile"),
    "cyborg:device_profile:delete": (ADMIN, "rule:is_admin", "Delete device profiles"),
    "cyborg:arq:get_all": (READER, ANYONE_IN_PROJECT, "List accelerator requests"),
    "cyborg:arq:get_one": (READER, ANYONE_IN_PROJECT, "Show an accelerator request"),
    "cyborg:arq:create": (MEMBER, None, "Create accelerator requests"),
    "cyborg:arq:update": (MEMBER, ANYONE_IN_PROJECT, "Bind or unbind, with a service token"),
    "cyborg:arq:delete": (MEMBER, ANYONE_IN_PROJECT, "Delete accelerator requests"),
    "cyborg:device:get_all": (MANAGER, None, "List devices"),
    "cyborg:device:get_one": (MANAGER, None, "Show a device"),
    "cyborg:device:enable": (ADMIN, None, "Enable a device"),
    "cyborg:device:disable": (ADMIN, None, "Disable a device"),
    "cyborg:device:clean": (ADMIN, None, "Erase an idle drive that is not known to be clean"),
    "accel:device:forget": (ADMIN, None, "Forget a device that is gone for good"),
    "accel:device:label": (EDIT_ATTRIBUTES, None, "Add and remove a device's labels"),
    "accel:device:pin": (EDIT_ATTRIBUTES, None, "Pin a device to some types, or unpin it"),
    "cyborg:deployable:get_all": (MANAGER, None, "List deployables"),
    "cyborg:deployable:get_one": (MANAGER, None, "Show a deployable"),
    "cyborg:deployable:program": (ADMIN, None, "Program an idle region"),
    "cyborg:attribute:get_all": (MANAGER, None, "List attributes"),
    "cyborg:attribute:get_one": (MANAGER, None, "Show an attribute"),
    "cyborg:attribute:create": (ADMIN, None, "Add an attribute to a deployable"),
    "cyborg:attribute:delete": (ADMIN, None, "Delete an attribute"),
    "accel:binding:get_all": (f"{READER} or rule:service_api", None, "List bindings"),
    "accel:binding:get_one": (f"{READER} or rule:service_api", None, "Show a binding"),
    "accel:binding:create": (SERVICE, None, "Bind a profile to an instance that the caller names"),
    "accel:binding:delete": (SERVICE, None, "Release bindings"),
    "accel:binding:extend": ("rule:accel:binding:create", None, "Extend a binding's lease"),
    FOR_PROJECT: (SERVICE, None, "Bind for another project, and then manage that binding"),
    SELF_SERVICE: (
        "rule:project_member_api",
        None,
        "Bind, extend and release without those rules, if the quota has self_service=true",
    ),
    "accel:candidate:get_all": (
        f"{MANAGER} or rule:service_api",
        None,
        "Show where a profile fits, and why not elsewhere",
    ),
    "accel:candidate:score": (MEMBER, None, "Score Nova's candidates, with a service token"),
    "accel:van:get_all": (f"{READER} or rule:service_api", None, "List VANs"),
    "accel:van:get_one": (f"{READER} or rule:service_api", None, "Show a VAN"),
    "accel:van:attach": (SERVICE, None, "Record that a VAN is attached or detached"),
    "accel:van:program": (MEMBER, None, "Give a VAN that has its region to itself a bitstream"),
    "accel:van:adopt": (ADMIN, None, "Give VANs that have no owner to an instance"),
    "accel:van:clean": (ADMIN, None, "Have a VAN's cleaning tried again now"),
    "accel:van:mark_clean": (ADMIN, None, "Declare a quarantined VAN clean"),
    "accel:host:get_all": (MANAGER, None, "List hosts"),
    "accel:host:get_one": (MANAGER, None, "Show a host"),
    "accel:host:drain": (ADMIN, None, "Drain a host, or resume it"),
    "accel:host:choose": (ADMIN, None, "Choose between the machines that use a host's name"),
    "accel:host:forget": (ADMIN, None, "Forget a host that is gone for good"),
    "accel:fleet:get": (MANAGER, None, "Show the map of hosts, cards and units"),
    "accel:fleet:get_own": (
        f"{READER} or rule:accel:fleet:get",
        None,
        "Show the map of quotas, leases and the queue",
    ),
    "accel:metrics:get": (f"{MANAGER} or rule:service_api", None, "Read the fleet's metrics"),
    "accel:metrics:all_projects": (SERVICE, None, "Read the metrics that name other projects"),
    "accel:supply:update": (SERVICE, None, "State what Kubernetes asks of a host"),
    "accel:bitstream:get_all": (f"{READER} or rule:service_api", None, "List bitstreams"),
    "accel:audit:get": (ADMIN, None, "Audit the hosts, with every project's VANs"),
    "accel:audit:run": (ADMIN, None, "Audit a host's guests too, and repair providers"),
    "accel:token:create": (ADMIN, None, "Create a token"),
    "accel:token:get_all": (ADMIN, None, "List tokens, without their secrets"),
    "accel:token:delete": (ADMIN, None, "Revoke a token"),
    "accel:quota:get_all": (READER, None, "List quotas, with what is held against them"),
    "accel:quota:get_one": (READER, None, "Show a project's quota"),
    "accel:quota:update": (ADMIN, None, "Set a project's quota"),
    "accel:quota:delete": (ADMIN, None, "Delete a project's quota"),
    "accel:apply": (
        "rule:cyborg:device_profile:create or rule:cyborg:attribute:create"
        " or rule:accel:quota:update",
        None,
        "Apply profiles, labels and quotas. Each section also needs the rules of its own routes",
    ),
    "accel:usage:get": (READER, None, "Report usage"),
    "accel:queue:get_all": (f"{READER} or rule:service_api", None, "List queued bindings"),
    "accel:history:get_all": (ADMIN, None, "Read the history"),
}


def list_rules() -> list[policy.RuleDefault]:
    """Return the default rules, for the enforcer and for oslo.policy's sample generator."""

    def deprecated(name: str, check: str | None) -> policy.DeprecatedRule | None:
        if check is None:
            return None
        reason = "The default now depends on the caller's role."
        return policy.DeprecatedRule(name, check, deprecated_reason=reason, deprecated_since="0.1")

    return [policy.RuleDefault(name, check) for name, check in BASE_RULES.items()] + [
        policy.RuleDefault(
            name,
            check,
            f"{meaning}.",
            deprecated_rule=deprecated(name, old),
            scope_types=["project"],
        )
        for name, (check, old, meaning) in RULES.items()
    ]


class Authorizer:
    """Checks policy rules, and caches each result for up to a second.

    Uncached, oslo.policy searches the disk for its files at each check.
    """

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._enforcer = load_enforcer(conf)
        for warning in unused_rule_warnings(self._enforcer):
            LOG.warning("%s", warning)
        self._cached_check = functools.lru_cache(4096)(self._check)

    def allow(self, who: Identity, rule: str) -> bool:
        """Return whether a caller passes a rule."""
        return self._cached_check(who, rule, int(time.monotonic()))

    def _check(self, who: Identity, rule: str, _second: int) -> bool:
        """Evaluate a rule. `_second` is only part of the cache's key, to make entries expire."""
        # The ledger confines the caller to its own project, so that is the target.
        target = {"project_id": who.project_id, "user_id": who.user_id}
        context = who.oslo_context(overwrite=False, request_id="unused")
        credentials = {**context.to_policy_values(), "is_admin": context.is_admin}
        return bool(self._enforcer.authorize(rule, target, credentials))


def load_enforcer(conf: cfg.ConfigOpts) -> policy.Enforcer:
    """Load the default rules and the operator's file, or raise BadConfiguration."""
    opts.set_defaults(conf)
    loading.check_values(conf)
    enforcer = policy.Enforcer(conf)
    enforcer.suppress_deprecation_warnings = True
    enforcer.register_defaults(list_rules())
    name = conf.oslo_policy.policy_file
    # A restriction that the operator wrote must not go unread in silence.
    if name != "policy.yaml" and not conf.find_file(name):
        raise loading.bad_option(conf, "oslo_policy", "policy_file", f"{name} does not exist")
    try:
        enforcer.load_rules()
    except Exception as error:  # PyYAML raises KeyError and others, as for `!!bool foo`.
        why = f"{conf.find_file(name)} is not a mapping of rule names to rules: {error}"
        raise loading.bad_option(conf, "oslo_policy", "policy_file", why) from error
    return enforcer


def unused_rule_warnings(enforcer: policy.Enforcer) -> list[str]:
    """Return a warning for each rule in the operator's file that nothing uses.

    A rule of the operator's own is in use if another refers to it.
    """
    words = {word.strip("()") for rule in enforcer.rules.values() for word in str(rule).split()}
    found = []
    for name in enforcer.file_rules:
        if name not in enforcer.registered_rules and f"rule:{name}" not in words:
            near = spelling.nearest(name, enforcer.registered_rules, min_similarity=0.8)
            hint = f"; is {near} meant?" if near else "."
            found.append(f"The rule {name!r} in {enforcer.policy_path} is ignored{hint}")
    return found
