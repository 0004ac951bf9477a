"""What a leader does once an event is committed. `table.py` says which effect follows which."""
