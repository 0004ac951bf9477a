"""All that talks to an agent: cards, credentials and the A2A client."""
