"""The SQLite file that operators share. No SQL is written outside this package."""
