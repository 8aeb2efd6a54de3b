"""The sidecar: one cache for all the engines on a host, which outlives them."""
