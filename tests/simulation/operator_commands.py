"""An operator, who gives commands at any moment. None of them may break a promise."""

DRAINED = "select name from accel_hosts where drained is not null"
MISSING = (
    "select d.uuid, h.name, d.address from accel_devices d "
    "join accel_hosts h on h.id = d.host_id where missing"
)


class Operator:
    def __init__(self, world):
        self._world = world

    def act(self):
        world, rows = self._world, self._world.database.rows
        stuck = [v for v in world.database.vans().values() if v.live and not v.wanted]
        # An mdev takes its data with it, so marking it clean is always true.
        mdevs = [v for v in stuck if v.state == "Quarantined" and world.card_of(v).named]
        options = [
            (1, self._drain, list(world.hosts)),
            (6, self._resume, [name for (name,) in rows(DRAINED)]),
            (2, self._clean, stuck),
            (8, self._mark_clean, mdevs),
            (8, self.forget_host, [host.name for host in world.hosts.values() if not host.agent]),
            (4, self._forget_device, rows(MISSING)),
        ]
        world.scheduler.choose(options)

    def resume_all(self):
        for (name,) in self._world.database.rows(DRAINED):
            self._resume(name)

    def _drain(self, name):
        self._send("host drained", "POST", f"/v2/hosts/{name}/drain", {})

    def _resume(self, name):
        self._send("host resumed", "POST", f"/v2/hosts/{name}/resume")

    def _clean(self, van):
        self._send("cleaning retried", "POST", f"/v2/vans/{van.uuid}/clean")

    def _mark_clean(self, van):
        path = f"/v2/vans/{van.uuid}/mark_clean"
        self._send("unit marked clean", "POST", path, {"reason": "by hand"})

    def forget_host(self, name):
        self._world.pass_time(130)
        self._forget("host", name, self._world.hosts[name].cards)

    def _forget_device(self, row):
        uuid, host, address = row
        cards = self._world.hosts[host].cards
        self._forget("device", uuid, [card for card in cards if address in card.addresses])

    def _forget(self, kind, key, cards):
        """Limit: what is forgotten is cleaned only if it comes back with its journal."""
        if not any(card.amnesic for card in cards):
            for card in cards:
                card.dismissed = True
            self._send(f"{kind} forgotten", "DELETE", f"/v2/{kind}s/{key}")

    def _send(self, event, *request):
        def send():
            if self._world.clients.send(*request).status < 300:
                self._world.scheduler.count(event, request[1])

        self._world.clients.start(" ".join(request[:2]), send)
