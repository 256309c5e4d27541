"""Rolling-origin evaluation: a refit at each of several past times, scored on the period that follows it."""
