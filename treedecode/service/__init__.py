"""The engine behind a socket. Bytes and sockets end here."""
