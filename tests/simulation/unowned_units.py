"""An operator who deals with the units that a restored database has left without an owner."""

import json

from accel.model.states import HOLDS_PLACE, is_unowned
from tests.simulation import cards
from tests.simulation.scheduler import Violation


class UnownedUnits:
    def __init__(self, world):
        self._world = world
        self.forgotten = {}
        """The VANs that a restore has taken from the ledger, each as it was before."""

    def note_restore(self, before):
        now = self._world.database.vans()
        for uuid, van in before.items():
            if van.instance and (uuid not in now or not now[uuid].instance):
                self.forgotten[uuid] = van

    def unowned(self):
        vans = self._world.database.vans().values()
        return [van for van in vans if is_unowned(van.state, van.instance)]

    def unrecorded(self):
        """A complaint for each unit that an agent holds and the ledger has yet to hear of."""
        live = {uuid for uuid, van in self._world.database.vans().items() if van.live}
        for host in self._world.hosts.values() if self.forgotten else ():
            # At an address that has no card, only units that were handed out are recorded.
            files = (host.journal / f"{card.address}.json" for card in host.cards)
            for file in (each for each in files if each.exists()):
                for deployable in json.loads(file.read_bytes())["books"].values():
                    for uuid, entry in deployable["entries"].items():
                        if entry["outcome"] in HOLDS_PLACE and uuid not in live:
                            yield f"the agent of {host.name} holds {uuid}, which has no VAN"

    def resolve(self, van):
        """Adopt it, with the rest of its bind, if its client still wants it. Or else release it."""
        request, vans = self.request_of(van), self.unowned()
        together = [each.uuid for each in vans if request and self.request_of(each) is request]
        whole = request and len(together) == _amount(request.profile)
        if whole and not (request.given_up or request.moved):
            self._world.clients.start(f"adopting {request}", self._adopt, request, together)
        else:
            self.release(van)

    def release(self, van):
        """Its guest is stopped first: an admin's release takes a unit from whoever has it."""
        clients = self._world.clients
        if request := self.request_of(van):
            clients.stop_guest(request)
            request.given_up = request.forced = True

        def send():
            if clients.send("DELETE", f"/v2/vans/{van.uuid}").status == 204:
                self._world.scheduler.count("unowned unit released", van.uuid)

        clients.start(f"releasing unowned VAN {van.uuid}", send)

    def resolve_all(self):
        self._require_all_recovered()
        for attempt in (self.resolve, self.release):
            for van in self.unowned():
                if van.uuid in {each.uuid for each in self.unowned()}:
                    attempt(van)
                    self._world.run_until_idle()

    def require_given_up(self, van):
        """Only an admin ends a recovered VAN that its client has been given and still wants."""
        request = self.request_of(van)
        if request and self.forgotten[van.uuid].unit.handle and not request.given_up:
            raise Violation(1, f"VAN {van.uuid} was taken from {request}: {van.fault}")

    def _require_all_recovered(self):
        """Once things have settled, a unit that its client still wants has a VAN and is shown."""
        world, vans = self._world, self._world.database.vans()
        for uuid, old in self.forgotten.items():
            wanted = old.unit.handle and old.wanted and uuid not in world.promises.ended
            if wanted and not self.request_of(old).given_up and uuid not in vans:
                raise Violation(3, f"VAN {uuid} was forgotten by a restore, and is still unknown")
        hosts = world.services.api.get("/v2/fleet")["hosts"]
        shown = {
            p["van_uuid"] for host in hosts for p in host["problems"] if p["kind"] == "unowned"
        }
        if hidden := {van.uuid for van in self.unowned()} - shown:
            raise Violation(3, f"the map does not show that {sorted(hidden)} have no owner")

    def _adopt(self, request, uuids):
        body = {
            "van_uuids": uuids,
            "instance_uuid": request.instance,
            "project_id": self.forgotten[uuids[0]].project,
            "device_profile_name": request.profile,
            **({"scheduler": "nova"} if request.by_nova else {"binding_uuid": request.uuid}),
        }
        reply = self._world.clients.send("POST", "/v2/adoptions", body)
        if reply.status == 200:
            self._world.scheduler.count("unowned unit adopted", request)
        elif "No VAN serves" in reply.fault:
            raise Violation(3, f"{request} cannot adopt its own units: {reply.fault}")

    def request_of(self, van):
        """The request for which a forgotten VAN was bound."""
        old = self.forgotten.get(van.uuid)
        return next(
            (r for r in self._world.clients.requests if old and r.uuid == old.request), None
        )


def _amount(profile):
    groups = cards.PROFILES[profile]
    return sum(
        int(n) for group in groups for key, n in group.items() if key.startswith("resources")
    )
