"""Device backends, found through the `kvhal.backends` entry points."""
