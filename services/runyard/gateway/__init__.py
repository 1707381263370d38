"""HTTP translation and the console."""
