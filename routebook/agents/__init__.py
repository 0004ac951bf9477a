"""Everything that talks to an agent: cards, credentials, the A2A client and the A2A server."""
