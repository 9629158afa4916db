"""Where computed tokens are kept, and how a sequence finds them again."""
