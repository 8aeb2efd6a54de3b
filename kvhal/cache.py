"""An import path of the first release."""

from kvhal.engine.cache import Cache as Cache
