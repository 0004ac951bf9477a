"""What a leader is told: tasks, Results, observations, cards and the passing of time."""
