"""/v2/devices: list cards; enable, disable, erase or forget one."""

from accel.api import replies, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import Body, FilterQuery, Text
from accel.ledger.admin import removal
from accel.ledger.inventory import devices
from accel.ledger.sync import drive_erasure


class DeviceQuery(FilterQuery):
    sortable = ("type", "vendor", "model")

    type: Text | None = None
    vendor: Text | None = None
    model: Text | None = None


class DisableOptions(Body):
    reason: Text | None = None


class DevicesController:
    """As in Cyborg, a device's `uuid` that is no UUID is 404 rather than 400."""

    @route("GET", "/v2/devices", "cyborg:device:get_all")
    def get_all(self, ctx: RequestContext, query: DeviceQuery) -> replies.DeviceList:
        page = ctx.ledger.read(devices.list_devices, query.paging(), query.filters())
        shown = [views.show_device(ctx, each) for each in page.items]
        return {"devices": shown, **ctx.next_link(page)}

    @route("GET", "/v2/devices/{uuid}", "cyborg:device:get_one")
    def get_one(self, ctx: RequestContext, uuid: Text) -> replies.Device:
        return views.show_device(ctx, ctx.ledger.read(devices.get_device, uuid))

    @route("POST", "/v2/devices/{uuid}/enable", "cyborg:device:enable", 204)
    def enable(self, ctx: RequestContext, uuid: Text) -> None:
        """Let a disabled device take binds again."""
        ctx.ledger.write(devices.set_enabled, uuid, True)

    @route("POST", "/v2/devices/{uuid}/disable", "cyborg:device:disable", 204)
    def disable(self, ctx: RequestContext, uuid: Text, body: DisableOptions | None) -> None:
        """Keep new binds off a device. It keeps its units.

        The `reason` is shown with the device, and kept in the history. Without one, a device that
        is already disabled keeps the reason that it has.
        """
        ctx.ledger.write(devices.set_enabled, uuid, False, body.reason if body else None)

    @route("POST", "/v2/devices/{uuid}/clean", "cyborg:device:clean", 202)
    def clean(self, ctx: RequestContext, uuid: Text) -> replies.Device:
        """Have the agent erase an idle drive that is not known to be clean.

        The device shows `cleaning` until its agent answers, and then `cleaning_fault` if the erase
        failed. The reply is 409 if it is clean, in use or being erased, and 400 if it is no drive
        or its agent is too old.
        """
        ctx.ledger.write(drive_erasure.request_erase, uuid)
        return views.show_device(ctx, ctx.ledger.read(devices.get_device, uuid))

    @route("DELETE", "/v2/devices/{uuid}", "accel:device:forget", 204)
    def forget(self, ctx: RequestContext, uuid: Text) -> None:
        """Remove the records of a device that is gone for good.

        The reply is 409 unless it is `missing`, and no instance holds a unit of it.
        """
        ctx.ledger.write(removal.forget_device, uuid)
