"""Notifications through oslo.messaging."""

from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

from oslo_config import cfg

from accel.conf import loading
from accel.errors import Unavailable

SECTION = "oslo_messaging_notifications"
ERROR_EVENTS = ("failed", "lost", "quarantined", "missing", "faulty", "silent", "cloned")
Notify = Callable[[Mapping[str, Any]], None]


def make_notifier(conf: cfg.ConfigOpts) -> Notify | None:
    """Return a function that sends one notification, or None if no driver is configured."""
    if not loading.has_section(conf, SECTION):
        return None
    import oslo_messaging as messaging

    from accel.rpc import oslo_transport

    transport = oslo_transport.load(conf, SECTION, messaging.get_notification_transport)
    notifier = messaging.Notifier(transport, publisher_id=f"accel-conductor:{conf.host}", retry=-1)
    installed = metadata.entry_points(group="oslo.messaging.notify.drivers").names
    if unknown := sorted(set(conf[SECTION].driver) - installed - {""}):
        why = f"{unknown[0]} is not installed; the drivers are {', '.join(sorted(installed))}"
        raise loading.bad_option(conf, SECTION, "driver", why)
    if not conf[SECTION].driver or not notifier.is_enabled():
        return None

    # The notifier logs a failure to send and returns, so the notification would count as sent.
    # There is no public hook for this. tests/unit/rpc/test_private_names.py guards the name.
    publish = transport._send_notification
    failures: list[Exception] = []

    def publish_and_keep_error(*arguments: Any, **options: Any) -> None:
        try:
            publish(*arguments, **options)
        except Exception as error:
            failures.append(error)

    transport._send_notification = publish_and_keep_error

    def notify(payload: Mapping[str, Any]) -> None:
        """Send a notification. Raise Unavailable if the broker does not take it."""
        failures.clear()
        send = notifier.error if payload["event"].endswith(ERROR_EVENTS) else notifier.info
        send({"request_id": payload["request_id"]}, f"accel.{payload['event']}", payload)
        if failures:
            raise Unavailable(f"The broker did not take a notification: {failures[0]}")

    return notify
