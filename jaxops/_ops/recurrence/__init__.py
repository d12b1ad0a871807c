"""The first-order linear recurrence."""
