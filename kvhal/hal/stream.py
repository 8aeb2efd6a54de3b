"""A released import path."""

from kvhal.hal.device import Event, Stream

__all__ = ["Event", "Stream"]
