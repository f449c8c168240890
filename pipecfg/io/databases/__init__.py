"""Tables in databases, which are named by SQLAlchemy URLs."""
