"""`pipecfg serve`: the HTTP API, and the worker processes behind it."""
