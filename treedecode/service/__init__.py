"""The engine behind a socket. `job` runs it on every rank, and `spawn` starts such a job on this machine."""
