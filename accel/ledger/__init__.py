"""The transactions on the database, which holds what should be."""
