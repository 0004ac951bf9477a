"""The HTTP host of the console, the A2A front door, health and metrics."""
