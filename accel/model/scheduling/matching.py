"""Whether an offer has the class, model and memory that a request asks for, and how it ranks."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from accel.model.hardware import Offer
from accel.model.profile_values import split_name
from accel.model.profiles import ANY_GPU, CARD_CLASSES, GPU_CLASSES, Request

GB = 1024
"""In MiB. Memory is sold in binary units."""
UNKNOWN_SIZE_MB = 1024 * GB
"""The rank of a GPU whose memory is not known, which puts it after the others."""
ECC_SIZES = {math.ceil(size * 15 / 16): size for size in (16, 20, 24, 32, 48)}
"""GDDR cards keep ECC in a sixteenth of their memory: the GB they report, and the GB sold."""
NAMED_SIZE_TOLERANCE = 0.15


class Rank(NamedTuple):
    """How well an offer suits a request that it matches. Lower is better."""

    model: int
    """Which of the request's models it is. 0 for the first, and if the request names none."""
    size_mb: int
    """The size at which it is sold, if the request is for `GPU`. Otherwise 0."""


def classes_serving(resource_class: str) -> tuple[str, ...]:
    """Return the resource classes of the offers that can serve a request for this class."""
    return GPU_CLASSES if resource_class == ANY_GPU else (resource_class,)


def has_class(request: Request, offer: Offer) -> bool:
    return offer.resource_class in classes_serving(request.resource_class)


def has_model(request: Request, offer: Offer) -> bool:
    return model_choice(request.models, offer.product_name) is not None


def has_memory(request: Request, offer: Offer) -> bool:
    """Return whether a unit is large enough. One of unknown size meets no minimum."""
    return not request.min_memory_mb or (sold_memory_mb(offer) or 0) >= request.min_memory_mb


def rank(request: Request, offer: Offer) -> Rank:
    """Return the rank of an offer that matches the request."""
    by_size = request.resource_class == ANY_GPU
    size = (sold_memory_mb(offer) or UNKNOWN_SIZE_MB) if by_size else 0
    return Rank(model_choice(request.models, offer.product_name) or 0, size)


def with_offer_class(request: Request, offer: Offer | None) -> Request:
    """Return the request as a VAN stores it: with its offer's class in place of `GPU`."""
    if offer is None or request.resource_class != ANY_GPU:
        return request
    return replace(request, resource_class=offer.resource_class)


@functools.lru_cache(maxsize=4096)
def model_choice(models: tuple[str, ...], product_name: str) -> int | None:
    """Return the index of the first model that the product is, or None. With no models, 0.

    A model's words must follow each other in the product's name. A size may be anywhere in it,
    so "A100 80GB" is both "A100-SXM4-80GB" and "A100 80GB PCIe".
    """
    words, sizes = split_name(product_name)
    for index, model in enumerate(models):
        wanted, wanted_sizes = split_name(model)
        runs = (words[start : start + len(wanted)] for start in range(len(words) + 1))
        if wanted_sizes <= sizes and wanted in runs:
            return index
    return None if models else 0


def is_whole_card(offer: Offer) -> bool:
    return offer.resource_class in CARD_CLASSES


def sold_memory_mb(offer: Offer) -> int | None:
    """Return the size at which one unit is sold, in MiB, or None if that is not known.

    Hardware reports less, because firmware and ECC take a part.
    """
    is_whole = is_whole_card(offer)
    name = (offer.product_name if is_whole else "") or offer.display_name
    return _sold_size(offer.memory_mb, name, is_whole)


@functools.lru_cache(maxsize=4096)
def _sold_size(reported_mb: int | None, name: str, is_whole: bool) -> int | None:
    named = sorted(split_name(name)[1])
    if not reported_mb:
        # A card on a VFIO driver reports nothing. Several sizes mean several products.
        return named[0] if len(named) == 1 else None
    # A name may also give another size, such as that of the CPU's memory on the same board.
    if close := [size for size in named if abs(size - reported_mb) <= size * NAMED_SIZE_TOLERANCE]:
        return min(close)
    if reported_mb < GB:
        return reported_mb
    whole_gb = math.ceil(reported_mb / GB)
    if is_whole:
        return ECC_SIZES.get(whole_gb, whole_gb) * GB
    # A share of a card may really have a size such as 1.5 GB.
    return whole_gb * GB if reported_mb >= whole_gb * GB * 15 / 16 else reported_mb
