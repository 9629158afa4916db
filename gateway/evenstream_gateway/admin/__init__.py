"""Routes for operators: status, cancel, metrics and the live page."""
