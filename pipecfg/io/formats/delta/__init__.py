"""Delta Lake tables. `deltalake` knows the protocol and commits; Polars reads the files that it names."""
