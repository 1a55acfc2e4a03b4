"""Text to ids: units and lexicons."""
