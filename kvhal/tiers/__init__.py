"""The tiers below host memory, and the record format that they hold."""
