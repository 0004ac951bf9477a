"""The shapes of everything that is sent, logged or configured."""
