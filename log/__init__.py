"""What is kept in NATS and in files: streams, the log, snapshots, keys and audit files."""
