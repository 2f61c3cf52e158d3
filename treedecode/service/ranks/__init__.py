"""What passes between the ranks of a service: requests and heartbeats."""
