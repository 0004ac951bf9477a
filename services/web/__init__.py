"""The HTTP server: the HTTP API, the A2A gateway, the console, health and metrics."""
