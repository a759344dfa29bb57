"""Runs statements and polls on what a store was given, blocking or not."""
