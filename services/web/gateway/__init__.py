"""Routebook as an A2A agent."""
