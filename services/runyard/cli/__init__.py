"""The runyard command."""
