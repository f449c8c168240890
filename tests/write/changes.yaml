# Each case makes its `writes` in turn to a new target, and then `holds` is what the target has, by `id`.
# A write has its `rows`, the options of `write`, and perhaps `fails`, a part of its error.
# `only` names what a target must have for the case: types, fixed_columns, records or decimals.

- name: names match in any letter case
  writes:
    - {rows: [{id: 1, k: a, Name: x}]}
    - {rows: [{ID: 2, K: b, name: y}], mode: append}
    - {rows: [{NAME: z, Id: 1, K: a}], mode: upsert, key: id}
  holds: [{id: 1, k: a, Name: z}, {id: 2, k: b, Name: y}]

- name: two columns do not go into one
  only: fixed_columns
  writes:
    - {rows: [{id: 1, k: a, n: 1}]}
    - {rows: [{id: 2, k: a, n: 2, N: 3}], mode: upsert, key: id, fails: two columns would go into 'n'}
  holds: [{id: 1, k: a, n: 1}]

- name: a whole float goes into integers
  writes:
    - {rows: [{id: 1, k: a, n: 5}]}
    - {rows: [{id: 2, k: a, n: 2.0}], mode: append}
    - {rows: [{id: 1.0, k: a, n: 7.0}], mode: upsert, key: id}
  holds: [{id: 1, k: a, n: 7}, {id: 2, k: a, n: 2}]

- name: a key matches by its value
  only: fixed_columns
  writes:
    - {rows: [{id: 1, k: a, n: 5}]}
    - {rows: [{id: "1", k: b, n: 6}], mode: upsert, key: id}
  holds: [{id: 1, k: b, n: 6}]

- name: a fraction needs a wider column
  only: types
  writes:
    - {rows: [{id: 1, k: a, n: 5}]}
    - {rows: [{id: 2, k: b, n: 2.5}], mode: upsert, key: id, fails: "cannot hold .*'2.5'.*new_columns: add"}
    - {rows: [{id: 2, k: b, n: 2.5}], mode: upsert, key: id, new_columns: add}
  holds: [{id: 1, k: a, n: 5.0}, {id: 2, k: b, n: 2.5}]

- name: no column is widened that would change an old value, or make text of a number
  only: types
  writes:
    - {rows: [{id: 1, k: a, n: 9007199254740993}]}
    - {rows: [{id: 2, k: a, n: 0.5}], mode: upsert, key: id, new_columns: add, fails: cannot hold|would change}
    - {rows: [{id: 2, k: a, n: x}], mode: upsert, key: id, new_columns: add, fails: cannot hold}
    - {rows: [{id: 2, k: a, n: "007"}], mode: upsert, key: id, new_columns: add, fails: cannot hold}
  holds: [{id: 1, k: a, n: 9007199254740993}]

- name: a decimal gets a wider scale
  only: types
  writes:
    - {rows: [{id: 1, k: a, n: 5}], cast: {n: "decimal(38,0)"}}
    - {rows: [{id: 2, k: a, n: 0.5}], mode: upsert, key: id, fails: "new_columns: add"}
    - {rows: [{id: 2, k: a, n: 0.5}], mode: upsert, key: id, new_columns: add}
  holds: [{id: 1, k: a, n: 5.0}, {id: 2, k: a, n: 0.5}]

- name: a new column needs asking for
  only: fixed_columns
  writes:
    - {rows: [{id: 1, k: a}]}
    - {rows: [{id: 2, k: a, n: 5}], mode: upsert, key: id, fails: "no column 'n'.*new_columns: add"}
    - {rows: [{id: 2, k: a, n: 5}], mode: upsert, key: id, new_columns: add}
  holds: [{id: 1, k: a, n: null}, {id: 2, k: a, n: 5}]

- name: a column of nulls fits any column, now or later
  writes:
    - {rows: [{id: 1, k: a, n: null, m: 3}]}
    - {rows: [{id: 2, k: b, n: 5, m: null}], mode: upsert, key: id}
  holds: [{id: 1, k: a, n: null, m: 3}, {id: 2, k: b, n: 5, m: null}]

- name: a column of nulls is added with its first value
  writes:
    - {rows: [{id: 1, k: a}]}
    - {rows: [{id: 2, k: a, n: null}], mode: upsert, key: id, new_columns: add}
    - {rows: [{id: 3, k: a, n: 5}], mode: upsert, key: id, new_columns: add}
  holds: [{id: 1, k: a, n: null}, {id: 2, k: a, n: null}, {id: 3, k: a, n: 5}]

- name: a column of nulls keeps the type that it has
  only: types
  writes:
    - {rows: [{id: 1, k: a, n: null}], cast: {n: integer}}
    - {rows: [{id: 2, k: a, n: x}], mode: upsert, key: id, fails: cannot hold}
    - {rows: [{id: 2, k: a, n: 4.0}], mode: upsert, key: id}
  holds: [{id: 1, k: a, n: null}, {id: 2, k: a, n: 4}]

- name: empty records fit any column, now or later
  only: records
  writes:
    - {rows: [{id: 1, k: a, meta: {}}]}
    - {rows: [{id: 2, k: a, meta: {x: 5, y: null, z: {}}}], mode: upsert, key: id}
    - {rows: [{id: 3, k: b, meta: {y: 1, z: {deep: true}}}], mode: upsert, key: id}
    - {rows: [{id: 4, k: b, meta: {}}], mode: upsert, key: id}
  holds:
    - {id: 1, k: a, meta: null}
    - {id: 2, k: a, meta: {x: 5, y: null, z: null}}
    - {id: 3, k: b, meta: {x: null, y: 1, z: {deep: true}}}
    - {id: 4, k: b, meta: null}

- name: a column that an upsert lacks
  writes:
    - {rows: [{id: 1, k: a, n: 1, code: "007"}, {id: 2, k: a, n: 2, code: "=x"}, {id: 3, k: b, n: 3, code: NA}]}
    - {rows: [{id: 1, k: a, n: 9}], mode: upsert, key: id, fails: "'code'.*missing_columns"}
    - {rows: [{id: 4, k: a, n: 4}, {id: 2, k: b, n: 6}, {id: 1, k: a, n: 5}], mode: upsert, key: id, missing_columns: keep}
    - {rows: [{id: 3, k: b, n: 7}], mode: upsert, key: id, missing_columns: clear}
  holds:
    - {id: 1, k: a, n: 5, code: "007"}
    - {id: 2, k: b, n: 6, code: "=x"}
    - {id: 3, k: b, n: 7, code: null}
    - {id: 4, k: a, n: 4, code: null}

- name: a record that has become null clears its fields
  writes:
    - {rows: [{id: 1, k: a, owner: {name: Ann}}, {id: 2, k: a, owner: {name: Bo}}, {id: 3, k: a, owner: {name: Cy}}], unnest: owner}
    - {rows: [{id: 1, k: a, owner: null}], unnest: owner, mode: upsert, key: id}
    - {rows: [{id: 2, k: a, owner: null}], unnest: owner, mode: upsert, key: id, new_columns: add, missing_columns: keep}
  holds: [{id: 1, k: a, owner.name: null}, {id: 2, k: a, owner.name: null}, {id: 3, k: a, owner.name: Cy}]

- name: a column with values is not taken for a record that was null
  writes:
    - {rows: [{id: 1, k: a, price: high, price.unit: kg}]}
    - {rows: [{id: 1, k: a, price.unit: g}], mode: upsert, key: id, fails: "'price' that the new rows lack"}
  holds: [{id: 1, k: a, price: high, price.unit: kg}]

- name: a key is neither null nor repeated
  writes:
    - {rows: [{id: 1, k: a}]}
    - {rows: [{id: 2, k: a}, {id: 2, k: b}], mode: upsert, key: id, fails: repeated}
    - {rows: [{id: 2, k: a}, {id: null, k: b}], mode: upsert, key: id, fails: "null"}
  holds: [{id: 1, k: a}]

- name: a deletion needs only its key
  writes:
    - {rows: [{id: 1, k: a, n: 1}, {id: 2, k: b, n: 2}]}
    - {rows: [{id: 2, k: b, gone: true}], mode: upsert, key: id, delete_when: gone}
  holds: [{id: 1, k: a, n: 1}]

- name: missing keys are deleted
  writes:
    - {rows: [{id: 1, k: a, n: 1}, {id: 2, k: b, n: 2}, {id: 3, k: c, n: 3}, {id: 4, k: c, n: 4}]}
    - {rows: [], mode: upsert, key: id, delete_missing: true, fails: no rows}
    - {rows: [{id: 2, k: a, n: 5}, {id: 3, k: c, n: -1}, {id: 5, k: c, n: 6}], mode: upsert, key: id, delete_missing: true, delete_when: n < 0}
    - {rows: [{id: 5, k: c}, {id: 6, k: c}], mode: upsert, key: id, delete_missing: true, missing_columns: keep}
  holds: [{id: 5, k: c, n: 6}, {id: 6, k: c, n: null}]

- name: only the rows of a condition are replaced
  writes:
    - {rows: [{id: 1, k: a, n: 1}, {id: 2, k: b, n: 2}, {id: 3, k: b, n: 3}]}
    - {rows: [{id: 4, k: a, N: 3.0}], mode: replace, where: n > 2}
  holds: [{id: 1, k: a, n: 1}, {id: 2, k: b, n: 2}, {id: 4, k: a, n: 3}]

- name: every version of a row
  writes:
    - &first
      rows: [{id: 1, k: a, day: "2024-03-01"}, {id: 2, k: a, day: "2024-03-01"}, {id: 1, k: b, day: "2024-03-03"}]
      cast: &day {day: date}
      mode: history
      key: id
      at: day
    - &second
      rows: [{id: 1, k: c, day: "2024-03-06"}, {id: 1, k: b, day: "2024-03-05"}, {id: 2, k: a, day: "2024-03-05"}]
      cast: *day
      mode: history
      key: id
      at: day
    - *first
    - *second
    - {rows: [{id: 1, k: z, day: "2024-03-06"}], cast: *day, mode: history, key: id, at: day, fails: no later than}
    - {rows: [{id: 2, k: z, day: "2024-02-01"}], cast: *day, mode: history, key: id, at: day, fails: no later than}
    - {rows: [{id: 3, k: a, day: "2024-04-01"}, {id: 3, k: b, day: "2024-04-01"}], mode: history, key: id, at: day, fails: repeated}
    - {rows: [{id: 3, k: a, day: null}], mode: history, key: id, at: day, fails: "'day' is null"}
  holds:
    - {id: 1, k: a, day: "2024-03-01", valid_from: "2024-03-01", valid_to: "2024-03-03"}
    - {id: 1, k: b, day: "2024-03-03", valid_from: "2024-03-03", valid_to: "2024-03-06"}
    - {id: 1, k: c, day: "2024-03-06", valid_from: "2024-03-06", valid_to: null}
    - {id: 2, k: a, day: "2024-03-01", valid_from: "2024-03-01", valid_to: null}

- name: deletions close a version
  writes:
    - {rows: [{id: 1, k: a, v: 1}, {id: 2, k: a, v: 1}, {id: 3, k: b, v: 1}], mode: history, key: id, at: v}
    - {rows: [{id: 1, k: a, v: 2, gone: true}, {id: 9, k: a, v: 2, gone: true}], mode: history, key: id, at: v, delete_when: gone}
    - {rows: [{id: 1, k: a, v: 4}, {id: 2, k: a, v: 5}], mode: history, key: id, at: v, delete_missing: true}
  holds:
    - {id: 1, k: a, v: 1, valid_from: 1, valid_to: 2}
    - {id: 1, k: a, v: 4, valid_from: 4, valid_to: null}
    - {id: 2, k: a, v: 1, valid_from: 1, valid_to: null}
    - {id: 3, k: b, v: 1, valid_from: 1, valid_to: 5}

- name: a key that comes back as it was is current again
  writes:
    - &both {rows: [{id: 1, k: a, v: 1}, {id: 2, k: a, v: 1}], mode: history, key: id, at: v, delete_missing: true}
    - {rows: [{id: 2, k: b, v: 2}], mode: history, key: id, at: v, delete_missing: true}
    - &back {<<: *both, rows: [{id: 1, k: a, v: 1}, {id: 2, k: b, v: 3}]}
    - *back
    - {<<: *both, rows: [{id: 2, k: b, v: 4}]}
    - *back
  holds:
    - {id: 1, k: a, v: 1, valid_from: 1, valid_to: 2}
    - {id: 1, k: a, v: 1, valid_from: 3, valid_to: 4}
    - {id: 1, k: a, v: 1, valid_from: 4, valid_to: null}
    - {id: 2, k: a, v: 1, valid_from: 1, valid_to: 2}
    - {id: 2, k: b, v: 2, valid_from: 2, valid_to: null}

- name: a time keeps its zone
  only: types
  writes:
    - {rows: [{id: 1, k: a, at: "2024-03-01 09:00:00"}], cast: {at: timestamp}}
    - &zoned {rows: [{id: 2, k: a, at: "2024-03-01 09:00:00+01:00"}], cast: {at: timestamptz}, mode: append, fails: has no zone}
    - {<<: *zoned, mode: upsert, key: id, new_columns: add}
  holds: [{id: 1, k: a, at: "2024-03-01T09:00:00"}]

- name: booleans and the numbers 0 and 1 stand for each other
  only: types
  writes:
    - {rows: [{id: 1, k: a, flag: true, n: 5}]}
    - {rows: [{id: 2, k: a, flag: 0, n: true}], mode: append}
    - {rows: [{id: 3, k: a, flag: "true", n: false}], mode: upsert, key: id}
    - {rows: [{id: 4, k: a, flag: 0.5, n: 1}], mode: upsert, key: id, fails: cannot hold}
    - {rows: [{id: 4, k: a, flag: false, n: 2}], mode: replace, where: not flag and n > 1}
  holds:
    - {id: 1, k: a, flag: true, n: 5}
    - {id: 2, k: a, flag: false, n: 1}
    - {id: 3, k: a, flag: true, n: 0}
    - {id: 4, k: a, flag: false, n: 2}

- name: a version gains and keeps columns
  writes:
    - {rows: [{id: 1, k: a, v: 1, n: 2, code: "007"}], mode: history, key: id, at: v}
    - {rows: [{id: 1, k: a, v: 2, n: 2.0, code: "007", more: null}], mode: history, key: id, at: v, new_columns: add}
    - {rows: [{id: 1, k: a, v: 3, n: 3}], mode: history, key: id, at: v, fails: missing_columns}
    - {rows: [{ID: 1, k: a, V: 3, n: 2, more: x}], mode: history, key: id, at: v, new_columns: add, missing_columns: keep}
  holds:
    - {id: 1, k: a, v: 1, n: 2, code: "007", valid_from: 1, valid_to: 3, more: null}
    - {id: 1, k: a, v: 3, n: 2, code: "007", valid_from: 3, valid_to: null, more: x}

- name: columns with odd names
  writes:
    - {rows: [{id: 1, k: a, "*": 1, index: 1, "^key$": 1}], mode: history, key: id, at: index}
    - {rows: [], mode: history, key: id, at: index}
    - {rows: [{id: 1, k: a, "*": 2, index: 2}], mode: history, key: id, at: index, missing_columns: keep}
  holds:
    - {id: 1, k: a, "*": 1, index: 1, "^key$": 1, valid_from: 1, valid_to: 2}
    - {id: 1, k: a, "*": 2, index: 2, "^key$": 1, valid_from: 2, valid_to: null}

- name: a plain table holds no history
  writes:
    - {rows: [{id: 1, k: a}]}
    - {rows: [{id: 1, k: b}], mode: history, key: id, new_columns: add, fails: holds no history}
  holds: [{id: 1, k: a}]
