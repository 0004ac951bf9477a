"""Who may do what: the roles, the NATS accounts that enforce them, and the JetStream proxy."""
