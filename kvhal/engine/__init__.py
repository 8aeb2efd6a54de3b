"""The KV cache: keys, layouts, the host pool, and streaming stores and restores."""
