"""Turns the text of a task into a fit for each agent."""
