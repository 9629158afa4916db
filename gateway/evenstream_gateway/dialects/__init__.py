"""One folder for each HTTP API. A dialect translates requests and replies, and imports no other dialect."""
