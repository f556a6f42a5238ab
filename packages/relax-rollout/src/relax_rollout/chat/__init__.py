"""Chat templates: what one writes around a turn, and how to fit a conversation to it."""
