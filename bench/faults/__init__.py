"""Real processes under real faults, and a check of the guarantees from the outside."""
