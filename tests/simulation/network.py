"""Messages in flight. Any of them may be the next to arrive."""

from dataclasses import dataclass

from accel.model.messages import Apply, CheckUse, Report, UseReport
from accel.rpc import wire


@dataclass(eq=False)
class Envelope:
    hostname: str | None
    """None is the conductors' queue."""
    message: object
    due: float = 0


class Network:
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self.envelopes = []
        self.rates = {}
        """How likely each fault is, for each message."""

    def to_conductor(self, message):
        self.to_agent(None, message)

    def to_agent(self, host, message):
        message = wire.decode(**wire.encode(message))
        if self._fault_fires("message lost", message):
            return
        envelope = Envelope(host, message)
        self.envelopes.append(envelope)
        if self._fault_fires("message repeated", message):
            self.envelopes.append(Envelope(host, message, self._later(0, 1, 2, 5, 20, 90)))
        elif self._fault_fires("message delayed", message):
            envelope.due = self._later(1, 2, 5, 20, 90, 300)

    def ready(self, listening):
        now = self._scheduler.seconds
        return [each for each in self.envelopes if each.due <= now and each.hostname in listening]

    def take(self, ready):
        envelope = ready[0]
        if len(ready) > 1 and self._fault_fires("message reordered", envelope.message):
            envelope = self._scheduler.pick(ready[1:])
        self.envelopes.remove(envelope)
        return envelope

    def _later(self, *delays):
        return self._scheduler.seconds + self._scheduler.pick(delays)

    def _fault_fires(self, fault, message):
        if fired := self._scheduler.chance(self.rates.get(fault, 0)):
            self._scheduler.count(fault, describe(message))
        return fired


def describe(message):
    match message:
        case Apply():
            wanted, released = (
                " ".join(map(_unit, units)) for units in (message.wanted, message.released)
            )
            return f"Apply {message.deployable} #{message.generation} +[{wanted}] -[{released}]"
        case Report():
            return f"Report {message.host} {message.serial} " + "; ".join(
                map(_device, message.devices)
            )
        case CheckUse():
            return f"CheckUse {message.binding[:8]}"
        case UseReport():
            return f"UseReport {message.binding[:8]}: {message.in_use or 'unused'}"
    return type(message).__name__


def _device(report):
    foreign = [each.name[:12] for part in report.device.deployables for each in part.foreign]
    words = [report.device.address, report.fault, foreign and f"foreign {foreign}"]
    for deployable in report.deployables:
        words.append(f"#{deployable.generation}")
        words += [
            f"{_unit(n.unit)}={n.outcome}{f'({n.fault})' * bool(n.fault)}" for n in deployable.units
        ]
    return " ".join(filter(None, words))


def _unit(unit):
    place = unit.place
    words = unit.uuid[:8], place.position and place.position.name, place.image and place.image.id
    return "/".join(filter(None, words)) + "*" * bool(unit.handle)
