"""Receipts: small files, each of which proves one task's events and holds no other task's."""
