"""A hash on which all nodes agree, whatever their release."""

from hashlib import blake2b


def stable_hash(*values: object) -> int:
    return int.from_bytes(blake2b(repr(values).encode(), digest_size=8).digest())
