"""Reusable parts of recipes."""
