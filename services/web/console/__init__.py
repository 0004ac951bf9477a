"""The console's pages, and the audit report that shares their views."""
