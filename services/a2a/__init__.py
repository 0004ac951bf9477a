"""A thin A2A client: versions 0.2, 0.3 and 1.0 over JSON-RPC, and 1.0 over HTTP+JSON."""
