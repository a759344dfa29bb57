"""Adoption of a database that a framework's own Postgres store has written.

`run` decides what becomes of each conversation. A framework's module reads it with that framework's
classes, and writes it through turnlog's adapter. `source` is what those modules have in common.
"""
