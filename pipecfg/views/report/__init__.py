"""A past run, as history gives it: as `text`, or as a `page` with its `graph`."""
