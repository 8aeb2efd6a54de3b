"""Connectors between inference engines and the cache."""
