"""The command and the inspector, and the jobs that only they do."""
