"""The one-process runtime, bus and weight sync."""
