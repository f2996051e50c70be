"""Host names, as different programs spell them."""


def same_host(one: str, other: str) -> bool:
    """The hypervisor's name for a host may have a domain that the agent's lacks, or the reverse."""
    short, long = sorted((one.lower(), other.lower()), key=len)
    return long == short or ("." not in short and long.startswith(f"{short}."))
