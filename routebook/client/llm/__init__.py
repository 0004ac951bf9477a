"""Asks an LLM which agent should take a task, for the coordinator and for `Router`."""
