"""Writes what TensorBoard shows: event files, their layout, tables and heat maps."""
