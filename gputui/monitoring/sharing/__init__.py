"""A recorder shares its live fleet over a Unix socket, and other monitors mirror it."""
