description: >-
  A flow with an error branch, which saves its result to SQLite.
  Try --input '{"number": 21}' and --input '{"number": "five"}'.
strategies: [doubler.py]
resources:
  db:
    type: database
    url: sqlite:///out/doubler.db
    models:
      results:
        number: {type: integer, required: true}
        doubled: integer
pipeline:
  - calculate:
      - double: {default: 5}
  - save:
      - insert: {database: "resource:db", model: results}
  - complain:
      - log: {message: "Nothing was saved: ${previous.error}", level: warning}
flow:
  start_at: calculate
  paths:
    - {from: calculate, to: save, condition: {type: output_equals, field: success, value: true}}
    - {from: calculate, to: complain}
    - {from: save, to: end_with_success}
    - {from: complain, to: end_with_failure}
