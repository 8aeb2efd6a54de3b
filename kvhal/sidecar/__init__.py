"""The `Store` behind a Unix socket: its protocol, its server and its one client."""
