- name: every row once, and how far apart a pair is
  input: {b: [1, 2], "day::date": ["2024-03-04", "2024-03-04"], amount: [80.11, 7.5], payee: [ACME LTD., Bolt]}
  other: {l: [1, 2], "day::date": ["2024-03-04", "2024-03-07"], amount: [7.5, 80.10], payee: [Zenith, Acme Ltd]}
  steps: "- match: {table: 'context:other', within: {amount: 0.01, day: 3 days}, similar: {payee: 0.85}}\n- drop: [day, day_right]"
  expect:
    b: [1, 2, null]
    amount: [80.11, 7.5, null]
    payee: [ACME LTD., Bolt, null]
    l: [2, null, 1]
    amount_right: [80.1, null, 7.5]
    payee_right: [Acme Ltd, null, Zenith]
    match: [both, left, right]
    amount_difference: [0.01, null, null]
    day_difference: [-3, null, null]
    payee_similarity: [1.0, null, null]
- name: equal keys pair in order, appear once, and null matches nothing
  input: {k: [a, b, a, null, a], n: [1, 2, 3, 4, 5]}
  other: {key: [null, a, c, a], match: [p, q, r, s]}
  steps: "- match: {table: 'context:other', on: {k: key}}"
  expect:
    k: [a, b, a, null, a, null, c]
    n: [1, 2, 3, 4, 5, null, null]
    match_right: [q, null, s, null, null, p, r]
    match: [both, left, both, left, left, right, right]
- name: a closer pair gives way to one more
  input: {n: [2, 1]}
  other: {n: [2, 3]}
  steps: "- match: {table: 'context:other', within: {n: 1}}"
  expect: {n: [2, 1], n_right: [3, 2], match: [both, both], n_difference: [-1, -1]}
- name: a tolerance is exact in its digits
  input: {k: [1, 2, 3, 4, 5, 6], n: [1.1, 0.30000000000000004, 1.0100001, 12345678901234.56, .inf, .nan]}
  other: {k: [1, 2, 3, 4, 5, 6], n: [1.09, 0.29, 1.0, 12345678901234.58, .inf, .nan]}
  steps: "- match: {table: 'context:other', on: k, within: {n: 0.01}}\n- filter: match = 'both'\n- select: [k, n_difference]"
  expect: {k: [1, 2], n_difference: [0.01, 0.01]}
- name: decimals and integers are exact beyond a float's digits
  input: {"n::decimal(30,2)": ["90071992547409930.01", "80071992547409930.02"]}
  other: {n: [80071992547409930, 90071992547409930]}
  steps: "- match: {table: 'context:other', within: {n: 0.015}}\n- select: [match, n_difference]"
  expect: {match: [both, left, right], "n_difference::decimal(38,2)": ["0.01", null, null]}
- name: a date meets a timestamp
  input: {"at::timestamp": ["2024-03-01 02:00:00", "2024-03-05 02:00:01"]}
  other: {"at::date": ["2024-03-01", "2024-03-05"]}
  steps: "- match: {table: 'context:other', within: {at: 2 hours}}\n- derive: {seconds: epoch(at_difference)}\n- select: [match, seconds]"
  expect: {match: [both, left, right], seconds: [7200.0, null, null]}
- name: names are alike whatever their case, accents, punctuation and order
  input: {name: ["Müller, Jörg", "O'Brien & Sons", "---", "Иванов"]}
  other: {name: ["Петров", "---", "OBRIEN SONS", "jorg muller"]}
  steps: "- match: {table: 'context:other', similar: {name: 0.9}}\n- filter: match = 'both'\n- select: [name_right, name_similarity]"
  expect: {name_right: [jorg muller, OBRIEN SONS], name_similarity: [1.0, 1.0]}
- name: a column without values pairs nothing
  input: {n: [1], s: [a]}
  other: {n: [null], s: [null]}
  steps: "- match: {table: 'context:other', within: {n: 1}, similar: {s: 0.5}}\n- select: match"
  expect: {match: [left, right]}
- name: no criteria
  input: {n: [1]}
  steps: "- match: {table: [{n: 1}]}"
  fails: check
  says: needs 'on', 'within' or 'similar'
- name: a column that the other table lacks
  input: {n: [1]}
  steps: "- match: {table: [{m: 1}], within: {n: 1}}"
  fails: check
  says: unknown column 'n' in the other table
- name: a tolerance for text
  input: {s: [a]}
  steps: "- match: {table: [{s: a}], within: {s: 1}}"
  fails: check
  says: needs numbers or dates, but 's' is text
- name: a tolerance in months
  input: {"d::date": ["2024-01-01"]}
  steps: "- match: {table: [{d: 2024-01-01}], within: {d: 1 month}}"
  fails: check
  says: in days
- name: a similarity in percent
  input: {s: [a]}
  steps: "- match: {table: [{s: a}], similar: {s: 85}}"
  fails: check
  says: from 0 to 1
- name: the input has a column named match
  input: {n: [1], match: [left]}
  steps: "- match: {table: [{n: 1}], on: n}"
  fails: check
  says: drop or rename
- name: the columns are known before the run
  input: {n: [1]}
  steps: "- match: {table: [{n: 1}], within: {n: 1}}\n- select: n_diference"
  fails: check
  says: n_difference
  line: 2
