"""End-to-end speech recognition training. docs/python.md lists the public names."""

__version__ = "0.1.0"
