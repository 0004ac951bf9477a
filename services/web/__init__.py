"""The HTTP server: the A2A gateway, the console, health and metrics."""
