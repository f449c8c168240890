description: Records validated, enriched and aggregated, with a counter and dead letters.
strategies: [records.py]
resources:
  stats: {type: properties, values: {enriched: 0}}
pipeline:
  - totals:
      - read: data/loans.csv
      - validate: {longest: 28}
        per: record
        rejects: dead
      - enrich: {stats: "resource:stats"}
        per: record
      - aggregate: {weeks: sum(weeks)}
  - summary:
      - summarize: {totals: "context:totals", dead: "context:dead", stats: "resource:stats"}
