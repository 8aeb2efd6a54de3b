"""The `Store`: records in a host pool and the tiers below it. Nothing here knows a device, or torch."""
