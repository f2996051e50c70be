"""Spelling hints for the names of hosts, profiles, classes, traits, models and functions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING

from accel.spelling import CUSTOM, nearest_same_model

if TYPE_CHECKING:
    from accel.client import Client, Host

MAX_PRODUCTS_SHOWN = 8
# These traits come and go with a region's bitstream, so the service does not list them.
FUNCTION_TRAIT_PREFIX = "CUSTOM_FPGA_FUNCTION_ID_"


def suggest_profile(client: "Client", name: str | None) -> AbstractContextManager[None]:
    """If the block fails because the profile is not found, suggest a similar name."""
    return _suggest_if_not_found(name, lambda: (each.name for each in client.profiles()))


def suggest_host(client: "Client", name: str | None) -> AbstractContextManager[None]:
    """If the block fails because the host is not found, suggest a similar name."""
    return _suggest_if_not_found(name, lambda: (each.name for each in client.hosts()))


def find_host(client: "Client", name: str) -> "Host":
    """Fetch a host. If it is not found, the error suggests a similar name."""
    with suggest_host(client, name):
        return client.host(name)


def require_host(client: "Client", name: str | None) -> None:
    """Raise if the named host does not exist, so that a typo is not shown as an empty host.

    Nothing is checked if the caller's role may not see hosts.
    """
    from accel.client import ApiError

    try:
        if name:
            find_host(client, name)
    except ApiError as error:
        if error.status != 403:
            raise


@contextmanager
def _suggest_if_not_found(name: str | None, names: Callable[[], Iterable[str]]) -> Iterator[None]:
    """If this name is not found, note the nearest one on the error."""
    from accel.client import ApiError, ClientError

    try:
        yield
    except ApiError as error:
        if name and error.code == "not_found" and name in str(error):
            with suppress(ClientError):
                near = nearest_same_model(name, names())
                if near and near != name:
                    error.add_note(f"Did you mean {near}?")
        raise


def function_warnings(client: "Client", names: Iterable[str]) -> Iterator[str]:
    """Yield a warning for each function that no bitstream has, if one has a similar name."""
    from accel.client import ClientError

    if not (wanted := dict.fromkeys(names)):
        return
    with suppress(ClientError):
        known = {each.function_name for each in client.bitstreams() if each.function_name}
        for name in wanted:
            if name not in known and (near := nearest_same_model(name, known)):
                yield f"no bitstream has the function {name}. Did you mean {near}?"


def model_warnings(client: "Client", lists: Iterable[str]) -> Iterator[str]:
    """Yield a warning for each name in these values of `accel:model` that no product matches."""
    from accel.client import ClientError
    from accel.model.profile_values import parse_models
    from accel.model.scheduling.matching import model_choice

    if not (wanted := dict.fromkeys(name for text in lists for name in parse_models(text))):
        return
    with suppress(ClientError):
        products = client.products()
        shown = products[:MAX_PRODUCTS_SHOWN] + ["more"] * (len(products) > MAX_PRODUCTS_SHOWN)
        for name in wanted:
            if products and all(model_choice((name,), each) is None for each in products):
                yield f"no device is of the model {name}. The fleet has {', '.join(shown)}."


class ProfileSpellChecker:
    """Checks a profile's keys against the fixed names and, if visible, the fleet's."""

    def __init__(self, client: "Client") -> None:
        from accel.client import ClientError

        offered: Mapping[str, Sequence[str]] = {}
        with suppress(ClientError):
            offered = client.traits()
        traits = {trait for each in offered.values() for trait in each if trait.startswith(CUSTOM)}
        self._offered = {"resources": sorted(offered), "trait": sorted(traits)}

    def correction(self, key: str) -> str | None:
        """Return the likely spelling of a custom class or trait that the API refused, or None."""
        from accel.model.profiles import CUSTOM_NAME

        kind, _, name = key.partition(":")
        if kind not in self._offered or CUSTOM_NAME.fullmatch(name):
            return None
        near = nearest_same_model(name, self._offered[kind]) or _fix_custom_prefix(name)
        return f"{kind}:{near}" if near and near != name else None

    def warnings(self, keys: Iterable[str]) -> Iterator[str]:
        """Yield a warning for each valid name that no device offers, if one is similar."""
        from accel.model.profiles import STANDARD_CLASSES

        for key in dict.fromkeys(keys):
            kind, _, name = key.partition(":")
            known = self._offered.get(kind, [])
            correct = name in (*known, *STANDARD_CLASSES) or name.startswith(FUNCTION_TRAIT_PREFIX)
            if not correct and (near := nearest_same_model(name, known)):
                yield f"no device offers {name}. Did you mean {near}?"


def _fix_custom_prefix(name: str) -> str | None:
    """Return the name with a misspelt CUSTOM_ prefix corrected, or None if it has none."""
    prefix, _, rest = name.upper().partition("_")
    if rest and prefix != "CUSTOM" and nearest_same_model(prefix, ["CUSTOM"]):
        return f"{CUSTOM}{rest}"
    return None
