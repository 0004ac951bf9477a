"""The base of every struct that enters the log."""

from msgspec import Struct


class Strict(Struct, frozen=True, forbid_unknown_fields=True):
    """Decoding fails on an unknown field, because skipping it could drop a limit."""
