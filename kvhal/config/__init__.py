"""Settings, and the files, variables and arguments that they come from."""

from kvhal.config.settings import Settings, load_settings

__all__ = ["Settings", "load_settings"]
