"""The conductor's periodic tasks: silent hosts, leases, abandoned requests, old records."""

from datetime import timedelta

from accel.ledger.admin import retention
from accel.ledger.allocation import arq_expiry, dequeue, ownership
from accel.ledger.sharing import lease_expiry
from accel.ledger.supply import assignment_times
from accel.ledger.sync import heartbeats
from accel.ledger.transaction import Ledger
from accel.openstack.nova import Nova
from accel.openstack.placement import Placement


def update_host_liveness(ledger: Ledger) -> None:
    """Record which hosts have fallen silent or come back."""
    for host in ledger.read(heartbeats.list_liveness_changes):
        ledger.write(heartbeats.record_liveness, host)


def repair_assignment_times(ledger: Ledger, longest: timedelta) -> None:
    """Bring back the times of scheduler assignments that a wrong clock put too far ahead."""
    for deployable in ledger.read(assignment_times.list_future_dated, longest):
        ledger.write(assignment_times.clamp_times, deployable, longest)


def expire_requests(ledger: Ledger, age: timedelta) -> None:
    """Delete the requests that have held no unit for `age`."""
    while ids := ledger.read(arq_expiry.list_expired, age):
        ledger.write(arq_expiry.delete_expired, ids, age)
    while ledger.write(dequeue.release_failed, age):
        pass


def expire_leases(ledger: Ledger) -> None:
    """Mark the expired leases that cannot end as overdue, and ask agents about the others."""
    while ids := ledger.read(lease_expiry.list_due):
        questions, without_units = ledger.write(lease_expiry.check_due, ids)
        for host, question in questions:
            assert ledger.transport is not None
            ledger.transport.to_agent(host, question)
        for uuid in without_units:
            ledger.write(lease_expiry.release_if_free, uuid, None)
        if len(ids) < lease_expiry.BATCH:
            break


def delete_old_records(ledger: Ledger, age: timedelta) -> None:
    """Delete the released VANs, history and other finished records that are older than `age`."""
    for batch in (
        retention.delete_old_vans,
        retention.delete_old_bindings,
        retention.delete_old_profile_versions,
        retention.delete_old_guest_addresses,
        retention.delete_old_history,
    ):
        while ledger.write(batch, age):
            pass


def trim_notifications(ledger: Ledger) -> None:
    """Delete the unsent notifications that are too old or too many.

    The sender cannot do this, as it blocks for as long as the broker is down.
    """
    for batch in (retention.delete_expired_notifications, retention.delete_surplus_notifications):
        while ledger.write(batch):
            pass


class OrphanCleaner:
    """Releases the units of deleted servers, as Nova does not retry a delete that failed."""

    def __init__(self, ledger: Ledger, nova: Nova, placement: Placement, grace: timedelta) -> None:
        self._ledger = ledger
        self._nova = nova
        self._placement = placement
        self._grace = grace
        self._after = ""

    def check_next_batch(self) -> None:
        """Check the next batch of instances, and release those that have been gone for `grace`.

        A service that does not answer ends the round: nothing is released on a guess.
        """
        batch = self._ledger.read(arq_expiry.list_nova_instances, self._after)
        self._after = batch[-1] if len(batch) == arq_expiry.BATCH else ""
        recorded = self._ledger.read(ownership.list_nova_arq_projects, batch)
        suspected = self._ledger.read(arq_expiry.list_orphaned_instances, self._grace)
        present = []
        for instance in dict.fromkeys([*suspected, *batch]):
            consumer = self._placement.consumer(instance)
            if consumer.project_id and recorded[instance] - {consumer.project_id}:
                self._correct_project(instance)
            if consumer.has_allocations or self._may_need_devices(instance):
                present.append(instance)
            else:
                self._ledger.write(arq_expiry.record_server_gone, instance, self._grace)
        if present:
            self._ledger.write(arq_expiry.record_servers_present, present)

    def _correct_project(self, instance: str) -> None:
        """Give an instance's requests the project of its server.

        Earlier releases, and Cyborg, gave an evacuated server's requests the admin's project.
        """
        if server := self._nova.server(instance):
            self._ledger.write(ownership.reassign_nova_arqs, instance, server.project_id)

    def _may_need_devices(self, instance: str) -> bool:
        """Whether Nova has the server, and it is on a host or on its way to one.

        An unshelve that fails leaves its requests behind, and the server on no host.
        """
        server = self._nova.server(instance)
        return server is not None and (server.busy or not server.offloaded)
