"""Notifications through oslo.messaging."""

from collections.abc import Callable, Mapping
from typing import Any

from oslo_config import cfg

from accel.conf import loading

SECTION = "oslo_messaging_notifications"
TROUBLES = ("failed", "lost", "quarantined", "missing", "faulty", "silent")
Notify = Callable[[Mapping[str, Any]], None]


def notifier(conf: cfg.ConfigOpts) -> Notify | None:
    """None if no driver is configured."""
    if not loading.has_section(conf, SECTION):
        return None
    import oslo_messaging as messaging

    try:
        transport = messaging.get_notification_transport(conf)
    except (messaging.MessagingException, ValueError) as error:
        raise loading.bad_option(
            conf, SECTION, "transport_url", "it is not a transport URL"
        ) from error
    # oslo.messaging swallows a failure to send, so it must keep trying while the broker is down.
    made = messaging.Notifier(transport, publisher_id=f"accel-conductor:{conf.host}", retry=-1)
    if not conf[SECTION].driver or not made.is_enabled():
        return None

    def notify(payload: Mapping[str, Any]) -> None:
        send = made.error if payload["event"].endswith(TROUBLES) else made.info
        send({"request_id": payload["request_id"]}, f"accel.{payload['event']}", payload)

    return notify
