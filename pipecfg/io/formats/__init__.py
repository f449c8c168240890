"""The file formats. registry.py lists them, and each is imported at first use."""
