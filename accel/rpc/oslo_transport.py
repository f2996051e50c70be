"""Loads an oslo.messaging transport, for RPC or for notifications."""

import logging
from collections.abc import Callable
from typing import Any

import oslo_messaging as messaging
from kombu import compression
from oslo_config import cfg
from oslo_messaging._metrics.client import oslo_messaging_metrics
from oslo_utils.importutils import try_import

from accel.conf import loading
from accel.rpc import rabbit

SECTION = "oslo_messaging_rabbit"
TRACING = "oslo_messaging_tracing"
RABBIT_DEFAULTS = {
    # With the library's 30 s, a service could stay away that long after the broker is back.
    "rabbit_interval_max": 3,
    # Without a limit, the broker gives a frozen conductor its full share for a minute or two.
    "rabbit_qos_prefetch_count": 4,
}


def load(
    conf: cfg.ConfigOpts,
    section: str,
    create: Callable[[cfg.ConfigOpts], Any],
    subscription: rabbit.Subscription | None = None,
) -> Any:
    """Make a transport with `create`, check its options, and patch its RabbitMQ driver.

    `section` has the `transport_url` that `create` reads. Nothing is connected yet.
    """
    logging.getLogger("oslo.messaging._drivers.impl_rabbit").addFilter(_applies_to_accel)
    # Older versions register these only on the global object, which accel.wsgi does not use.
    # They do not list them publicly either, hence the private import, which
    # tests/unit/rpc/test_private_names.py guards.
    conf.register_opts(oslo_messaging_metrics, "oslo_messaging_metrics")
    try:
        transport = create(conf)
    except ImportError as error:
        raise loading.missing_library(conf, section, "transport_url", error.name) from error
    except (messaging.MessagingException, ValueError) as error:
        if getattr(error, "driver", None) == "kafka" and not try_import("confluent_kafka"):
            raise loading.missing_library(
                conf, section, "transport_url", "confluent_kafka"
            ) from error
        # The library's own message would quote the URL, password and all.
        why = "it is not a transport URL such as rabbit://USER:PASSWORD@HOST:5672/VHOST"
        raise loading.bad_option(conf, section, "transport_url", why) from error
    if SECTION in conf:
        for name, value in RABBIT_DEFAULTS.items():
            conf.set_default(name, value, SECTION)
    loading.check_values(conf)
    if SECTION in conf and (method := conf[SECTION].kombu_compression):
        try:
            compression.get_encoder(method)
        except KeyError:
            why = f"kombu has no {method}; zstd needs the package zstandard, and brotli its own"
            raise loading.bad_option(conf, SECTION, "kombu_compression", why) from None
    if TRACING in conf and conf[TRACING].tracing_enabled and not try_import("opentelemetry"):
        raise loading.missing_library(conf, TRACING, "tracing_enabled", "opentelemetry")
    rabbit.patch_driver(transport, subscription)
    return transport


def tls_failures(conf: cfg.ConfigOpts) -> list[str]:
    """Try each configured broker that is reached over TLS, and return why any cannot be used."""
    found = rabbit.tls_failures(load(conf, "DEFAULT", messaging.get_rpc_transport))
    notifying = load(conf, "oslo_messaging_notifications", messaging.get_notification_transport)
    return sorted({*found, *rabbit.tls_failures(notifying)})


def _applies_to_accel(record: logging.LogRecord) -> bool:
    """Return False for the driver's warning that RabbitMQ 4.3 needs the quorum options."""
    return not str(record.msg).startswith("Quorum queues are disabled")
