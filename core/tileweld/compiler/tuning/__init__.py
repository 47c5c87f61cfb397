"""The search for schedules, and its stored results."""
