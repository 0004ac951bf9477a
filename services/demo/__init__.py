"""Real A2A agents with canned answers, for the demo, the examples and the compose file."""
