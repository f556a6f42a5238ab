"""The model families on the fast path, each declared once."""
