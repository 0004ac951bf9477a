"""Archives: the old part of the log outside NATS, and the little that NATS keeps of it."""
