"""Finds the project of a Nova server.

Nova's calls name none, and carry the token of whoever acts on the server. In an evacuation or an
unshelve, that may be an admin of another project.
"""

from collections.abc import Mapping
from dataclasses import replace

from oslo_log import log

from accel.api.context import RequestContext
from accel.errors import Attached, Invalid, Unavailable
from accel.ledger.allocation import ownership, releases
from accel.ledger.allocation.bind_arqs import BindTarget

LOG = log.getLogger(__name__)


def project_from_nova(ctx: RequestContext, instance: str) -> str | None:
    """Return the server's project, or None if Nova has no such server or cannot be asked.

    A member may have named anyone's server, so for a member the latter raises Unavailable, and
    Placement stands in for a Nova that is not configured.
    """
    nova, placement = ctx.backend.cloud.nova, ctx.backend.cloud.placement
    try:
        if ctx.is_self_service and placement and not nova:
            return placement.consumer(instance).project_id
        server = nova.server(instance) if nova else None
    except Unavailable as error:
        LOG.warning("Cannot ask for the project of instance %s: %s", instance, error)
        if ctx.is_self_service:
            raise Unavailable(
                f"OpenStack cannot be asked whose server {instance} is, if any; try again."
            ) from error
        return None
    return server.project_id if server else None


def project_from_nova_or_placement(ctx: RequestContext, instance: str) -> str | None:
    """Return the server's project by Nova, or else by its allocation in Placement, or None."""
    project, placement = project_from_nova(ctx, instance), ctx.backend.cloud.placement
    try:
        return project or (placement.consumer(instance).project_id if placement else None)
    except Unavailable as error:
        LOG.warning("Cannot ask for the project of instance %s: %s", instance, error)
        return None


def add_server_projects(
    ctx: RequestContext, targets: Mapping[str, BindTarget]
) -> dict[str, BindTarget]:
    """Return the targets of a PATCH, each with its server's project if that can be found."""
    instances = {target.instance_uuid for target in targets.values()}
    projects = {instance: project_from_nova_or_placement(ctx, instance) for instance in instances}
    result = dict(targets)
    for uuid, target in targets.items():
        if project := projects[target.instance_uuid]:
            if target.project_id not in (None, project):
                raise Invalid(
                    f"/project_id: server {target.instance_uuid} belongs to project {project}; "
                    "leave the path out."
                )
            result[uuid] = replace(target, project_id=project, is_servers_project=True)
    return result


def delete_server_arqs(ctx: RequestContext, instance: str) -> None:
    """Delete a server's ARQs, even if another project has attached a binding of its own to it.

    Nova does this before an evacuation, which another project must not be able to stop.
    """
    ledger = ctx.instance_ledger
    try:
        ledger.write(releases.delete_instance_arqs, instance)
    except Attached:
        if not (project := project_from_nova_or_placement(ctx, instance)):
            raise
        ledger.write(ownership.release_server, instance, project)
