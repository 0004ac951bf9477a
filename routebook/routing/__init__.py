"""The state, its fold, and every rule of routing. No I/O, no clock, no randomness."""
