"""One SELECT, as a plan: `syntax` reads it, `planner` binds it to a `Block`, and `assembly` builds that."""
