pipeline:
  - read: {database: "sqlite:///source.db", table: s}
    incremental: at
  - write: {database: "sqlite:///shop.db", table: t, mode: append}
  - write: {database: "sqlite:///shop.db", table: u, mode: append}
