def copies(db, text):
    """How many events of the log hold this text."""
    query = "SELECT count(*) FROM turnlog.trace_events WHERE strpos(concat(data, meta), %s) > 0"
    return db.execute(query, [text]).fetchone()[0]
