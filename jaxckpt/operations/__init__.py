"""The verbs: save, restore, convert, inspect, diff and predict."""
