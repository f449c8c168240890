"""The routes under /api, by subject."""
