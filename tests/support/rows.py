"""What a statement costs, counted in rows, which no clock and no page layout can disturb."""

ROWS_READ = """
SELECT sum(seq_tup_read + idx_tup_fetch)
       + (SELECT sum(pg_stat_get_xact_tuples_returned(indexrelid)) FROM pg_stat_user_indexes)
FROM pg_stat_xact_user_tables WHERE schemaname = 'turnlog'
"""


def rows_read(connection, work):
    """The table rows and index entries that `work` reads through this connection."""
    with connection.transaction():
        (before,) = connection.execute(ROWS_READ).fetchone()
        work()
        return connection.execute(ROWS_READ).fetchone()[0] - before
