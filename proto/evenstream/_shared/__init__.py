"""What gateway and backend share and a client does not need. Internal."""
