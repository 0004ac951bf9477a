"""The `routebook` command."""
