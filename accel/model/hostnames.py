"""Compares host names, which different programs spell differently."""


def same_host(one: str, other: str) -> bool:
    """Return whether two names are one host's, ignoring case and a domain that only one has."""
    short, long = sorted((one.lower(), other.lower()), key=len)
    return long == short or ("." not in short and long.startswith(f"{short}."))
