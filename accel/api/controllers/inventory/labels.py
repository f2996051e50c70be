"""/v2/devices/{uuid}/labels and /pins: add traits to a device, and limit it to some types."""

from typing import Annotated

from pydantic import Field

from accel.api import replies
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import Body, Name, Text
from accel.ledger.inventory import labels
from accel.ledger.inventory.attributes import MAX_ATTRIBUTES

Traits = Annotated[list[Name], Field(max_length=MAX_ATTRIBUTES, examples=[["CUSTOM_FAST"]])]


class LabelChanges(Body):
    add: Traits = Field([])
    remove: Traits = Field([])


class NewPins(Body):
    types: list[Name] = Field(
        max_length=MAX_ATTRIBUTES, description="The ids or display names of offers, or modes."
    )


class LabelsAndPins(replies.Reply):
    labels: list[str]
    """The traits that operators have added."""
    pins: list[str]
    """The only offers or modes that it serves. If there are none, it may serve any."""


class LabelsController:
    @route("PATCH", "/v2/devices/{uuid}/labels", "accel:device:label")
    def label(self, ctx: RequestContext, uuid: Text, body: LabelChanges) -> LabelsAndPins:
        """Add and remove traits of all of a device's offers.

        They are stored as `trait` attributes of its deployables. The call can be repeated.
        A trait that the driver reports cannot be removed.
        """
        now = ctx.ledger.write(labels.change_labels, uuid, body.add, body.remove)
        return {"labels": now.labels, "pins": now.pins}

    @route("PUT", "/v2/devices/{uuid}/pins", "accel:device:pin")
    def pin(self, ctx: RequestContext, uuid: Text, body: NewPins) -> LabelsAndPins:
        """Limit a device to some of its types, or with an empty list lift the limit.

        They replace the `mode` attributes of its deployables. A deployable that has none of
        the types is not limited. Units that are held stay, whatever their type.
        """
        now = ctx.ledger.write(labels.set_pins, uuid, body.types)
        return {"labels": now.labels, "pins": now.pins}
