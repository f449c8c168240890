- name: groups come as they first appear
  input: {k: [b, null, a, b], "n::tinyint": [100, 1, null, 100]}
  steps: "- aggregate: {by: K, total: sum(n), rows: count(*), mean: total / rows}"
  expect: {k: [b, null, a], total: [200, 1, null], rows: [2, 1, 1], mean: [100.0, 1.0, null]}
  oracle: select k, sum(n), count(*), sum(n) / count(*) from input group by k order by min(rowid)
- name: no rows make no groups, but one total
  input: {"k::text": [], "n::bigint": []}
  steps: "- aggregate: {by: k, n: sum(n)}\n- aggregate: {groups: count(*), n: sum(n)}"
  expect: {groups: [0], n: [null]}
- name: aggregate by odd names, and by a column without values
  input: {"*": [1, 1], "^a$": [2, 2], a: [1, 2], 2024: [null, null]}
  steps: "- aggregate: {by: ['*', '^a$', 2024], input: sum(a), 2025: max(`2024`)}"
  expect: {"*": [1], "^a$": [2], 2024: [null], input: [3], 2025: [null]}
- name: aggregate with keys alone
  input: {k: [2, 1, 2], n: [1, 2, 3]}
  steps: "- aggregate: {by: k}"
  expect: {k: [2, 1]}
- name: aggregate needs aggregates
  input: {k: [1], n: [1]}
  steps: "- aggregate:\n    by: k\n    total: n"
  fails: check
  says: "'n'"
  line: 3
- name: pivot keeps the order, and an absent cell is null even for count
  input: {s: [y, null, y, y], k: [b, a, b, null], n: [1, 2, 3, 4]}
  steps: "- pivot: {index: s, columns: k, values: n, aggregate: count}"
  expect: {s: [y, null], b: [2, null], a: [null, 1], "null": [1, null]}
- name: pivot by numbers, with the other columns as its index
  input: {s: [a, a], t: [1, 1], y: [2024, 2023], n: [x, z]}
  steps: "- pivot: {columns: y, values: n}\n- select: [s, t, 2023, 2024]"
  expect: {s: [a], t: [1], 2023: [z], 2024: [x]}
- name: pivot by dates, without an index
  input: {"d::date": ["2024-01-01", "2024-01-02", "2024-01-01"], n: [1, 2, 3]}
  steps: "- pivot: {columns: d, values: n, aggregate: sum}"
  expect: {"2024-01-01": [4], "2024-01-02": [2]}
- name: pivot by odd labels
  input: {s: [1, 1, 1], k: ["*", "^s$", k], n: [1, 2, 3]}
  steps: "- pivot: {index: s, columns: k, values: n}"
  expect: {s: [1], "*": [1], "^s$": [2], k: [3]}
- name: pivot by columns named like patterns
  input: {"^s$": [1, 1], "^k$": [a, b], "^n$": [1, 2]}
  steps: "- pivot: {index: '^s$', columns: '^k$', values: '^n$'}"
  expect: {"^s$": [1], a: [1], b: [2]}
- name: pivot loses no repeated cell
  input: {s: [null, null], k: [a, a], n: [1, 2]}
  steps: "- pivot: {index: s, columns: k, values: n}"
  fails: run
  says: "repeated in 2 rows; say with `aggregate: sum`"
- name: pivot does not replace its index
  input: {s: [1], k: [s], n: [1]}
  steps: "- pivot: {index: s, columns: k, values: n}"
  fails: run
  says: already a column
- name: pivot with an unknown aggregate
  input: {s: [1], k: [a], n: [1]}
  steps: "- pivot: {index: s, columns: k, values: n, aggregate: summ}"
  fails: check
  says: Did you mean 'sum'
- name: unpivot goes row by row, and keeps nulls
  input: {s: [a, b], 2023: [1, null], 2024: [0.5, 2.0]}
  steps: "- unpivot: s"
  expect: {s: [a, a, b, b], name: ["2023", "2024", "2023", "2024"], value: [1.0, 0.5, null, 2.0]}
  oracle: from input unpivot include nulls (value for name in ("2023", "2024")) order by s, name
- name: unpivot of lists keeps them whole
  input: {a: [[1, 2]], b: [[3]], c: [0]}
  steps: "- unpivot: {index: [], columns: [a, b], name: '*', value: a}"
  expect: {"*": [a, b], a: [[1, 2], [3]]}
- name: unpivot of columns without values
  input: {s: [a], x: [null], y: [null]}
  steps: "- unpivot: s"
  expect: {s: [a, a], name: [x, y], value: [null, null]}
- name: unpivot does not mix types
  input: {a: [1], b: [x]}
  steps: "- unpivot"
  fails: check
  says: "'a' is integer but 'b' is text"
- name: unpivot does not replace its index
  input: {name: [a], b: [1]}
  steps: "- unpivot: name"
  fails: check
  says: must differ
- name: pivot by lists is refused
  input: {k: [[1]], n: [1]}
  steps: "- pivot: {columns: k, values: n}"
  fails: check
  says: cannot name columns
- name: pivot loses no cell to nanoseconds
  input: {"k::timestamp_ns": ["2024-01-01 00:00:00.000000001"], n: [1]}
  steps: "- pivot: {columns: k, values: n}"
  fails: run
  says: nanoseconds
- name: aggregate by expressions, one named like its column
  input: {k: [a, a, b], n: [1, 12, 15]}
  steps: "- aggregate: {by: [k, {n: n // 10 * 10}], total: sum(n), above: total - n}"
  expect: {k: [a, a, b], n: [0, 10, 10], total: [1, 12, 15], above: [1, 2, 5]}
- name: aggregate by a misspelt expression
  input: {amount: [1]}
  steps: "- aggregate: {by: {big: amuont > 1}, n: count(*)}"
  fails: check
  says: Did you mean 'amount'
- name: pivot several values, and fill what fits
  input: {s: [x, x, y], k: [a, b, a], n: [1, 2, 3], t: [p, q, r]}
  steps: "- pivot: {columns: k, values: [n, t], fill: 0}"
  expect: {s: [x, y], n_a: [1, 3], n_b: [2, 0], t_a: [p, r], t_b: [q, null]}
- name: describe
  input: {k: [b, a, a], n: [1, null, 5], l: [[1], [1], null], none: [null, null, null]}
  steps: "- describe"
  expect:
    column: [k, n, l, none]
    type: [text, integer, list of integer, empty]
    nulls: [0, 1, 1, 3]
    distinct: [2, 2, 1, 0]
    min: [a, "1", null, null]
    max: [b, "5", null, null]
    mean: [null, 3.0, null, null]
    q1: [null, 2.0, null, null]
    median: [null, 3.0, null, null]
    q3: [null, 4.0, null, null]
    commonest: [a (2), null, null, null]
    why_text: [null, null, null, null]
- name: describe gives the three commonest values
  input: {n: [7, 7, 5, 5, 9, 9, 9, 6, 6, null, null, null, null]}
  steps: "- describe\n- select: [q1, median, q3, commonest]"
  expect: {q1: [6.0], median: [7.0], q3: [9.0], commonest: ["9 (3), 5 (2), 6 (2)"]}
- name: pivot follows ordered categories
  input: {k: [a, a, b, a], "band::low < mid < high < top": [top, null, low, high], pay: [4, 0, 1, 3]}
  steps: "- pivot: {index: k, columns: band, values: pay}"
  expect: {k: [a, b], low: [null, 1], high: [3, null], top: [4, null], "null": [0, null]}
- name: the sum of a number that names a column
  input: {2024: [5]}
  steps: "- aggregate: {total: sum(2024)}"
  fails: check
  says: '"2024"'
