"""Checks keystonemiddleware's token cache at start-up, rather than at the first request."""

from typing import Any

from oslo_config import cfg

from accel.conf import loading

SECTION = "keystone_authtoken"


def enforce_tls(conf: cfg.ConfigOpts) -> None:
    """Switch to the advanced pool if `memcache_tls_enabled` is set.

    The simple pool ignores that option, and would send tokens in the clear.
    """
    if conf[SECTION].memcache_tls_enabled:
        conf.set_override("memcache_use_advanced_pool", True, SECTION)


def check_loads(conf: cfg.ConfigOpts, middleware: Any) -> None:
    """Raise BadConfiguration if the token cache cannot be built from its options.

    It builds a spare cache and one client of it. Neither connects to a server. The middleware
    has no public way to do that before a request; tests/functional/cmd/test_missing_libraries.py
    guards the private names.
    """
    from oslo_cache.exception import ConfigurationError

    # Older versions lack the option.
    through_oslo = "use_oslo_cache" in conf[SECTION] and conf[SECTION].use_oslo_cache
    option = "use_oslo_cache" if through_oslo else "memcached_servers"
    if not conf[SECTION][option]:
        return
    try:
        cache = middleware._token_cache_factory()
        cache.initialize({})
        if not through_oslo:
            with cache._cache_pool.reserve():
                pass
    except ImportError as error:
        raise loading.missing_library(conf, SECTION, option, error.name) from error
    except (ConfigurationError, ValueError) as error:
        raise loading.bad_option(conf, SECTION, option, str(error)) from error
