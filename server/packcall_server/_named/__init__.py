"""Named values: their versions, their place in the store, and their part in calls."""
