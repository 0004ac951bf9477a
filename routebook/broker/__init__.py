"""The NATS client: connection, JetStream streams, consumers, requests and objects."""
