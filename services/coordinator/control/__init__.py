"""The control verbs, by which commands and clients steer a leader. `verbs.py` lists them."""
