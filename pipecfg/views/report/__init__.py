"""Reports of a past run: `text` for a terminal, and `page` as HTML."""
