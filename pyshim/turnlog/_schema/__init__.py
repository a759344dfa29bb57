"""The inside of `turnlog.migrate`."""
