- name: nulls pass rules, unique and references
  input: {a: [1, null, null], b: [1, 1, 1]}
  steps: "- check: {rules: [a > 0], not_null: b, unique: [a, b], references: {table: [{id: 1}], on: {a: id}}, min_rows: 3}"
  expect: {a: [1, null, null], b: [1, 1, 1]}
- name: each broken rule is counted
  input: {a: [-1, -1, null, 5]}
  steps: "- check: {rules: a > 0, not_null: a, unique: a}\n- filter: a = 5"
  fails: run
  says: "3 bad rows: a > 0 is false in 2; 'a' is null in 1; 'a' is repeated in 2"
- name: references to several tables
  input: {a: [1, 2], b: [x, y]}
  steps: "- check:\n    references: [{table: [{a: 1}, {a: 1}, {a: 2.0}], on: a}, {table: [{b: x}], on: b}]"
  fails: run
  says: "'b' is not in the other table in 1 row"
- name: nothing is in an empty list
  input: {a: [1]}
  steps: "- check: {references: {table: [], on: a}}"
  fails: run
  says: not in the other table
- name: a reference needs a key
  input: {a: [1]}
  steps: "- check: {references: {table: [{a: 1}], on: []}}"
  fails: check
  says: needs 'on'
- name: odd names in a failed check
  input: {"*": [1, 1], "^a$": [2, 2], _error: [x, y]}
  steps: "- check: {unique: ['*', '^a$']}"
  fails: run
  says: is repeated in 2 rows
- name: too few rows
  input: {a: [1]}
  steps: "- filter: a > 1\n- check: {min_rows: 1}"
  fails: run
  says: has 0 rows, but min_rows is 1
  line: 2
- name: a rule that overflows blames the check
  input: {a: [9000000000000000000]}
  steps: "- sort: a\n- check: a * 2 > 0\n- limit: 1"
  fails: run
  says: overflow
  line: 2
- name: check needs something to check
  input: {a: [1]}
  steps: "- check"
  fails: check
  says: needs one of
