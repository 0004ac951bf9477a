"""The one writer of the log. `leader.py` shows the whole job."""
