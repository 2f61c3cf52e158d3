"""What the client and the server agree on. docs/protocol.md is the specification."""
