"""The work behind the commands that operators run: status, clear, verify and size."""
