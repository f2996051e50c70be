"""Replays seeded requests for three vGPU types against real Placement.

accel's API, ledger, policy and Placement sync are real, in this process. The cards and their
agents are stand-ins, and time is counted in requests: one request, one second.

Types of 2, 4 and 8 units a card are asked for 70:20:10, rotating every 500 requests. Lifetimes are
exponential, averaging 170 requests, and a retype lasts 10. Eight clients start together. Each
fetches the profile and claims the first candidate of each host in a random order, while the
conductor opens and reserves cards. Placement has `allocation_conflict_retry_count = 1`. A refused
request counts as one that could fit if the ledger has room for it when its round ends. The fixed
split is the one that serves most in a sequential model (`--model`): with seed 1 it is 32, 18 and 14
cards.

Deletes and the ends of retypes fall between rounds, so this does not test a retype's last step
against a claim; `test_a_claim_from_before_the_retype_keeps_its_card` does.
"""

import argparse
import heapq
import itertools
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import requests

from accel.db.tables import deployables
from accel.ledger import deployable_store
from accel.ledger.sync import van_transitions
from accel.model.handles import MDEV, mdev_handle
from accel.model.hardware import Deployable, Device, Holding, Offer, Place, Tenure
from accel.model.messages import DeployableReport, DeviceReport, Report, UnitReport
from accel.model.profiles import Request
from accel.model.scheduling import fit
from accel.model.states import WANTED, Outcome
from benchmarks.infrastructure import must_run
from tests.chaos.servers import lasting_port
from tests.support.api import ARQS, bind_patch, eventually, new_uuid, vgpu
from tests.support.processes import ROOT
from tests.support.rig import Rig
from tests.support.servers import scratch_database
from tests.support.services import Service

HOSTS, CARDS = 16, 4
UNITS = {"half": 2, "quarter": 4, "eighth": 8}
SHARES, ROTATION = [70, 20, 10], 500
LIFETIME, RETYPE_TIME, CLIENTS = 170, 10, 8
OWNER = {"project_id": "replay", "user_id": "replay", "consumer_type": "INSTANCE"}

# No fetch waits for a retype, as the clock stands still while a client waits.
CONFIG = f"""
[DEFAULT]
host_timeout = 1000000
[nova]
oldest_compute_release = 34
[placement]
auth_type = admin_token
token = admin
endpoint = {{url}}
endpoint_override = {{url}}
timeout = 300
drain_time = {RETYPE_TIME}
supply_wait = {RETYPE_TIME}
"""


@dataclass(frozen=True)
class BootRequest:
    number: int
    type: str
    ends: int


def workload(seed, count):
    chance = random.Random(seed)
    boots = []
    for number in range(count):
        turn = number // ROTATION % len(SHARES)
        (kind,) = chance.choices(list(UNITS), SHARES[-turn:] + SHARES[:-turn])
        boots.append(
            BootRequest(number, kind, number + max(1, round(chance.expovariate(1 / LIFETIME))))
        )
    return boots


def best_split(boots):
    """With hindsight, the number of cards for each type that serves the most."""

    def served(kind, cards):
        ends, count = [], 0
        for boot in (boot for boot in boots if boot.type == kind):
            while ends and ends[0] <= boot.number:
                heapq.heappop(ends)
            if len(ends) < cards * UNITS[kind]:
                heapq.heappush(ends, boot.ends)
                count += 1
        return count

    sizes = range(HOSTS * CARDS + 1)
    table = {kind: [served(kind, cards) for cards in sizes] for kind in UNITS}
    splits = (s for s in itertools.product(sizes, repeat=len(UNITS)) if sum(s) == HOSTS * CARDS)
    best = max(
        splits, key=lambda split: sum(table[k][n] for k, n in zip(UNITS, split, strict=True))
    )
    return dict(zip(UNITS, best, strict=True))


def simulate_fixed_split(boots, fixed, seed):
    """What a replay of fixed inventories counts, one request at a time and with no servers."""
    chance, count, ending = random.Random(seed), Counter(), defaultdict(list)
    held = [[] for _ in fixed]

    def fits(card, kind):
        return set(card) <= {kind} and len(card) < UNITS[kind]

    for boot in boots:
        for card in ending.pop(boot.number, ()):
            card.pop()
        first_of_host = {}
        for number, (card, kinds) in enumerate(zip(held, fixed, strict=True)):
            if boot.type in kinds and card.count(boot.type) < UNITS[boot.type]:
                first_of_host.setdefault(number % HOSTS, card)
        card = chance.choice(list(first_of_host.values())) if first_of_host else None
        if card is not None and fits(card, boot.type):
            card.append(boot.type)
            ending[boot.ends].append(card)
            count["served"] += 1
        else:
            count.update({"refused": card is not None, "over-allocated": card is not None})
            count["missed"] += any(fits(each, boot.type) for each in held)
    return count


class Placement:
    """A server of its own, on an empty MariaDB database."""

    def __init__(self, stack, directory, lab):
        config, port = directory / "placement.conf", lasting_port()
        config.write_text(
            "[api]\nauth_strategy = noauth2\n[placement]\nallocation_conflict_retry_count = 1\n"
            "[placement_database]\nmax_pool_size = 10\n"
            f"connection = {stack.enter_context(scratch_database('mariadb'))}\n"
        )
        must_run(lab / "venv/bin/placement-manage", "--config-file", config, "db", "sync")
        command = [lab / "venv/bin/python", ROOT / "tools/openstack-lab/serve.py"]
        env = {
            **os.environ,
            "OS_PLACEMENT_CONFIG_DIR": str(directory),
            "PYTHONDONTWRITEBYTECODE": "",
        }
        log = directory / "placement.log"
        stack.callback(Service("", log, *command, "placement.wsgi.api", port, env=env).kill)
        self.url, self._local = f"http://127.0.0.1:{port}", threading.local()
        eventually(self._answers, 300)

    def call(self, method, path, *accepted, **options):
        if not hasattr(self._local, "session"):
            self._local.session = requests.Session()
            self._local.session.trust_env = False
        headers = {"X-Auth-Token": "admin", "OpenStack-API-Version": "placement 1.39"}
        reply = self._local.session.request(
            method, self.url + path, headers=headers, timeout=300, **options
        )
        assert reply.ok or reply.status_code in accepted, reply.text
        return reply

    def add(self, name, totals, **more):
        uuid = self.call("POST", "/resource_providers", json={"name": name, **more}).json()["uuid"]
        inventories = {name: {"total": total} for name, total in totals.items()}
        body = {"inventories": inventories, "resource_provider_generation": 0}
        self.call("PUT", f"/resource_providers/{uuid}/inventories", json=body)
        return uuid

    def claim(self, group, instance, chance):
        """As Nova's scheduler does: the first candidate of each host, until one is granted."""
        amounts = [f"{k.partition(':')[2]}:{v}" for k, v in group.items() if "resources:" in k]
        traits = [key.partition(":")[2] for key in group if key.startswith("trait:")]
        query = {"resources": "VCPU:1", "resourcesdevice_profile_0": ",".join(amounts)}
        query |= {"requireddevice_profile_0": ",".join(traits) or None, "limit": 1000}
        # A class that no provider has had yet is unknown.
        found = self.call("GET", "/allocation_candidates", 400, params=query).json()
        by_host = {}
        for candidate in found.get("allocation_requests", ()):
            by_host.setdefault(candidate["mappings"][""][0], candidate)
        for host in chance.sample(sorted(by_host), len(by_host)):
            body = {**by_host[host], **OWNER, "consumer_generation": None}
            for attempt in range(4):
                time.sleep(chance.uniform(0, attempt * 0.2))  # A tenth of Nova's pause.
                reply = self.call("PUT", f"/allocations/{instance}", 409, json=body)
                if reply.ok:
                    return by_host[host]["mappings"]["device_profile_0"][0]
                if reply.json()["errors"][0]["code"] != "placement.concurrent_update":
                    break
        return None

    def _answers(self):
        try:
            return self.call("GET", "/").ok
        except requests.ConnectionError:
            return False


def offer(kind):
    return Offer(
        name=kind,
        resource_class="VGPU",
        handle_type=MDEV,
        traits=(f"CUSTOM_MDEV_{kind.upper()}",),
        mode=kind,
        draws={kind: 1},
    )


CARD = Deployable(name="", offers=tuple(map(offer, UNITS)), counters=UNITS)


def report(host, model=CARD):
    devices = []
    for address in (f"0000:{number:02x}:00.0" for number in range(1, CARDS + 1)):
        card = replace(model, name=f"{host}_{address}")
        device = Device(address=address, type="GPU", vendor="-", model="-", deployables=(card,))
        devices.append(DeviceReport(driver="replay", device=device, deployables=(), digest="-"))
    addresses = tuple(each.device.address for each in devices)
    return Report(
        host=host, node=host, boot_id="-", serial=1, addresses=addresses, devices=tuple(devices)
    )


def completed_reports(tx):
    """What the agents would report, once they had done as told."""
    for deployable in deployable_store.lock(tx, deployables.c.due_at.is_not(None)):
        units = []
        for van in deployable.vans.values():
            handle = mdev_handle(deployable.row.address, van.unit.place.offer)
            outcome = Outcome.READY if van.state in WANTED else Outcome.RELEASED
            units.append(UnitReport(replace(van.unit, handle=handle), outcome))
        done = DeployableReport(
            name=deployable.row.name, generation=deployable.generation, units=tuple(units)
        )
        van_transitions.apply_report(tx, deployable, done)


def could_fit(tx, kinds):
    """How many of these requests the ledger has room for, one after another."""
    states = [deployable.state() for deployable in deployable_store.load(tx, deployables.c.id > 0)]
    count = 0
    for kind in kinds:
        request = Request("VGPU", (f"CUSTOM_MDEV_{kind.upper()}",))
        states.sort(key=lambda state: not state.held)
        for number, state in enumerate(states):
            if isinstance(place := fit.fit(state.deployable, state.held, request), Place):
                states[number] = replace(
                    state, held=(*state.held, Holding("", place, Tenure.OWNED))
                )
                count += 1
                break
    return count


class Replay:
    """`fixed` gives the types of each card in turn. Without it, accel writes the providers."""

    def __init__(self, stack, lab, seed, fixed=None, *, hosts=HOSTS, model=CARD, wait=RETYPE_TIME):
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.placement, self.seed, self.publishes = (
            Placement(stack, directory, lab),
            seed,
            not fixed,
        )
        config = CONFIG.format(url=self.placement.url)
        config = config.replace(f"supply_wait = {RETYPE_TIME}", f"supply_wait = {wait}")
        self.rig = stack.enter_context(closing(Rig(directory, config=config)))
        self.rig.ledger.transport = None
        self.api, self.pool = self.rig.api, stack.enter_context(ThreadPoolExecutor(CLIENTS))
        self.profiles = {kind: self.api.profile(vgpu(kind)) for kind in model.counters}
        self.count, self.ending, self.granted = Counter(), defaultdict(list), defaultdict(list)

        roots = {}
        for host in (f"host{number:02}" for number in range(hosts)):
            uuid = f"00000000-0000-4000-8000-0000000000{host[-2:]}"
            roots[host] = self.placement.add(host, {"VCPU": 1000}, uuid=uuid)
            self.rig.conductor.receive(report(host, model))
        self.cards = {each["rp_uuid"]: each for each in self.api.all("deployables")}
        for kind in UNITS if fixed else ():
            self.placement.call("PUT", f"/resource_classes/CUSTOM_{kind.upper()}")
        # Each type goes to as many hosts as can be.
        spread = sorted(self.cards.values(), key=lambda card: card["name"].partition("_")[2])
        for card, kinds in zip(spread, fixed or (), strict=False):
            totals = {f"CUSTOM_{kind.upper()}": UNITS[kind] for kind in kinds}
            where = {"uuid": card["rp_uuid"], "parent_provider_uuid": roots[card["hostname"]]}
            self.placement.add(card["name"], totals, **where)

    def run(self, boots):
        """The clients send their requests together, once there is one for each."""
        wave = []
        for boot in boots:
            self.rig.seconds = boot.number
            for each in self.ending.pop(boot.number, ()):
                self._delete(*each)
            self.conduct()
            wave.append(boot)
            if len(wave) == CLIENTS or boot is boots[-1]:
                self._race(wave)
                wave = []
            if boot.number % 200 == 199:
                print(f"  after {boot.number + 1}: {dict(self.count)}", file=sys.stderr)
        for uuid, kinds in self.granted.items():
            seen = self.placement.call("GET", f"/resource_providers/{uuid}/allocations").json()
            assert len(seen["allocations"]) == len(kinds), "Placement disagrees with the replay"
        return self.count

    def _race(self, wave):
        clients = [self.pool.submit(self.boot, boot) for boot in wave]
        while wait(clients, timeout=0.25).not_done:
            if self.publishes:
                self.rig.run("publish")
        results = [(boot, *client.result()) for boot, client in zip(wave, clients, strict=True)]
        for boot, _, provider, _ in results:
            if provider:
                kinds = self.granted[provider]
                kinds.append(boot.type)
                self.count["over-allocated"] += len(set(kinds)) > 1 or len(kinds) > UNITS[boot.type]
        for boot, instance, provider, bound in results:
            self.count["served"] += bound
            if bound:
                self.ending[wave[-1].number + boot.ends - boot.number].append(
                    (boot, instance, provider)
                )
            elif provider:
                self.count["refused"] += 1
                self._delete(boot, instance, provider)
        if failed := [boot.type for boot, *_, bound in results if not bound]:
            self.count["missed"] += self.rig.ledger.read(could_fit, failed)

    def boot(self, boot):
        instance, name = new_uuid(), self.profiles[boot.type]
        group = {f"resources:CUSTOM_{boot.type.upper()}": "1"}
        if self.publishes:
            (group,) = self.api.all("device_profiles", f"name={name}")[0]["groups"]
        provider = self.placement.claim(
            group, instance, random.Random(f"{self.seed} {boot.number}")
        )
        if provider is None:
            return instance, None, False
        (arq,) = self.api.expect(201, "POST", ARQS, {"device_profile_name": name}).json["arqs"]
        patch = {arq["uuid"]: bind_patch(self.cards[provider], instance)}
        status = self.api.send("PATCH", ARQS, patch).status
        assert status in (202, 404, 409), status
        return instance, provider, status == 202

    def _delete(self, boot, instance, provider):
        self.api.expect(204, "DELETE", f"{ARQS}?instance={instance}")
        self.placement.call("DELETE", f"/allocations/{instance}")
        self.granted[provider].remove(boot.type)

    def conduct(self):
        self.rig.ledger.write(completed_reports)
        if self.publishes:
            self.rig.run("publish")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lab", type=Path, help="the OpenStack lab, installed; it need not be up")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--only", choices=["accel", "fixed", "everything"], action="append")
    parser.add_argument("--model", action="store_true", help="take the baselines from a model")
    options = parser.parse_args()
    boots = workload(options.seed, options.requests)
    split = best_split(boots)
    ways = {
        "accel": None,
        "fixed": [[kind] for kind, cards in split.items() for _ in range(cards)],
        "everything": [list(UNITS)] * (HOSTS * CARDS),
    }
    print(f"Seed {options.seed}, {len(boots)} requests. The best fixed split is {split}.")
    print("Supply      Served  Could fit  Share   Over-allocated  Refused after a claim")
    failed = False
    for way in options.only or ways:
        if options.model and ways[way]:
            count, name = simulate_fixed_split(boots, ways[way], options.seed), f"{way}*"
        else:
            name = way
            with ExitStack() as stack:
                count = Replay(stack, options.lab.absolute(), options.seed, ways[way]).run(boots)
        fitted = count["served"] + count["missed"]
        share, over, refused = count["served"] / fitted, count["over-allocated"], count["refused"]
        print(
            f"{name:11} {count['served']:6}  {fitted:9}  {share:6.1%}  {over:14}  {refused:21}",
            flush=True,
        )
        failed |= name == "accel" and bool(share < 0.95 or over or refused)
    if options.model:
        print("* From the sequential model.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
