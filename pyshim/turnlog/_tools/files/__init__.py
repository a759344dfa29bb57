"""Conversation files: what `turnlog import` reads and `turnlog export` writes."""
