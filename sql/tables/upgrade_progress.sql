-- Empty, or one row: the tasks whose projections an upgrade has yet to bring up to date. See admin/finish_upgrade.sql.
CREATE TABLE turnlog.upgrade_progress (
    after_task   text COLLATE "C" NOT NULL,
    through_task text COLLATE "C" PRIMARY KEY
);
