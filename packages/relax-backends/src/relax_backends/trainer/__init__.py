"""The torch trainer."""
