"""What Routebook stores: the log, snapshots, content, keys and audit files."""
