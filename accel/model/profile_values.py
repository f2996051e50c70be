"""Parses the values of a group's `accel:` keys. A refusal gives the nearest right form."""

import math
import re
from enum import StrEnum

from accel import spelling

MIB_PER_UNIT = {"M": 1, "G": 1024}
MAX_MEMORY_MB = 4096 * 1024
MAX_MODELS = 16
HINT = "Did you mean "
MEMORY = re.compile(r"([1-9][0-9]{0,6})([MGmg])")
_LOOSE_MEMORY = re.compile(r"\D*?(\d{1,12}(?:\.\d{1,9})?)\s*([MGT]?)(?:I?B?|[A-Z]*BYTES?)\+?")
_MODEL_SEPARATORS = re.compile(r"\sor\s|[|;/]", re.IGNORECASE)
_WORD = re.compile(r"[^\W_]+")
_SIZE_WORD = re.compile(r"([0-9]{1,4})gb")


class BadValue(ValueError):
    """A value has the wrong form. The message says which is right, and leaves out the key."""


class Affinity(StrEnum):
    """What the units of all the groups that have the same `accel:affinity` must share."""

    NVLINK = "nvlink"
    SWITCH = "switch"
    NUMA = "numa"


def did_you_mean(suggestion: str | None) -> str:
    """Return the end of a refusal: a full stop, and the suggestion if there is one."""
    return f". {HINT}{suggestion}?" if suggestion else "."


def words_of(name: str) -> tuple[str, ...]:
    """Return the words of a model's or a product's name, in lower case."""
    return tuple(_WORD.findall(name.lower()))


def split_name(name: str) -> tuple[tuple[str, ...], frozenset[int]]:
    """Return a name's words without its sizes, such as "80GB", and those sizes in MiB."""
    words = words_of(re.sub(r"(?i)(?<=\d) (?=gb\b)", "", name))
    sizes = frozenset(int(match[1]) * 1024 for match in map(_SIZE_WORD.fullmatch, words) if match)
    return tuple(word for word in words if not _SIZE_WORD.fullmatch(word)), sizes


def parse_number(text: str, noun: str, most: int) -> int:
    """Return a whole number from 1 to `most`. `noun` names it in the refusal."""
    if re.fullmatch(r"[1-9][0-9]{0,8}", text) and int(text) <= most:
        return int(text)
    loose = re.fullmatch(r"[\s+xX]*0*([1-9][0-9]{0,8})(\.0*)?[\sxX]*", text)
    hint = did_you_mean(loose[1] if loose and int(loose[1]) <= most else None)
    raise BadValue(f"{noun} is a whole number from 1 to {most}, not {text!r}{hint}")


def parse_memory(text: str) -> int:
    """Return a size such as `20G` or `512M` in MiB."""
    match = MEMORY.fullmatch(text)
    if match and (size := int(match[1]) * MIB_PER_UNIT[match[2].upper()]) <= MAX_MEMORY_MB:
        return size
    meant = _guess_memory(text)
    if meant == 0:
        raise BadValue(f"a size is above 0, not {text!r}; for any size, leave the key out.")
    if meant and meant > MAX_MEMORY_MB:
        # A size in MiB with the wrong suffix, such as 81920G.
        in_mib = int(match[1]) if match else meant
        hint = did_you_mean(format_memory(in_mib) if in_mib <= MAX_MEMORY_MB else None)
        raise BadValue(f"a size is at most {format_memory(MAX_MEMORY_MB)}, not {text!r}{hint}")
    hint = did_you_mean(format_memory(meant) if meant else None)
    raise BadValue(f"a size is a whole number with G or M, such as 20G, not {text!r}{hint}")


def format_memory(mib: int) -> str:
    """Return a size as `accel:min_memory` takes it."""
    return f"{mib}M" if mib % 1024 else f"{mib // 1024}G"


def _guess_memory(text: str) -> int | None:
    """Return the MiB that a size in another form stands for, or None."""
    match = _LOOSE_MEMORY.fullmatch(text.strip().upper())
    if not match or text.strip().startswith("-"):
        return None
    number = float(match[1])
    # Without a unit, it is the one that gives the size of a real card: GB, MiB or bytes.
    unstated = 1024 if number < 512 else 1 if number <= MAX_MEMORY_MB else 2**-20
    return math.ceil(number * {**MIB_PER_UNIT, "T": 2**20, "": unstated}[match[2]])


def parse_models(text: str) -> tuple[str, ...]:
    """Return the names in a comma-separated list, without repeats."""
    names = [" ".join(name.split()) for name in text.split(",")]
    if _MODEL_SEPARATORS.search(text) or not all(map(words_of, names)):
        parts = map(str.strip, _MODEL_SEPARATORS.sub(",", text).split(","))
        hint = did_you_mean(",".join(filter(words_of, parts)))
        form = "models are one or more names with commas between them, such as H100,A100"
        raise BadValue(f"{form}, not {text!r}{hint}")
    if "*" in text or "?" in text:
        hint = did_you_mean(re.sub(r"\.?[*?]", "", text).strip(", "))
        raise BadValue(f"a model matches whole words, and takes no wildcard as in {text!r}{hint}")
    distinct: dict[tuple[str, ...], str] = {}
    for name in names:
        distinct.setdefault(words_of(name), name)
    if len(distinct) > MAX_MODELS:
        raise BadValue(f"a group may name {MAX_MODELS} models, not {len(distinct)}.")
    return tuple(distinct.values())


def parse_affinity(text: str) -> Affinity:
    """Return the affinity that the text names, in any letter case."""
    if found := next((each for each in Affinity if each == text.lower()), None):
        return found
    names = [str(each) for each in Affinity]
    other_names = {"nvswitch": "nvlink", "xgmi": "nvlink", "pci": "switch", "socket": "numa"}
    known = {**other_names, **{name: name for name in names}}
    meant = next((name for word, name in known.items() if word in text.lower()), None)
    hint = did_you_mean(meant or spelling.nearest(text, names))
    raise BadValue(f"an affinity is 'nvlink', 'switch' or 'numa', not {text!r}{hint}")
