- name: complete fills only the rows that it adds, for each group
  input: {k: [b, null, b, b], x: [3, 1, 1, null], n: [null, 1, 2, 3]}
  steps: "- complete: {column: x, by: k, fill: {n: 0}}"
  expect:
    k: [b, b, b, b, null, null, null]
    x: [1, 2, 3, null, 1, 2, 3]
    n: [2, 0, null, 3, 1, 0, 0]
- name: complete keeps repeated rows, and those between its steps
  input: {x: [0, 0, 7, 10], n: [1, 2, 3, 4]}
  steps: "- complete: {column: x, step: 5}"
  expect: {x: [0, 0, 5, 7, 10], n: [1, 2, null, 3, 4]}
- name: complete by months stays at their ends
  input: {"d::date": ["2024-02-29", "2024-05-31"]}
  steps: "- complete: {column: d, step: 1 month}\n- derive: {d: d::text}"
  expect: {d: ["2024-02-29", "2024-03-31", "2024-04-30", "2024-05-31"]}
- name: complete by hours
  input: {"t::timestamp": ["2024-01-01 22:00", "2024-01-02 02:00"], n: [1, 2]}
  steps: "- complete: {column: t, step: 2 hours, fill: 0}\n- derive: {t: hour(t)}"
  expect: {t: [22, 0, 2], n: [1, 0, 2]}
- name: complete adds no float beside one that is there
  input: {x: [0.1, 0.3, 0.5]}
  steps: "- complete: {column: x, step: 0.1}"
  expect: {x: [0.1, 0.2, 0.3, 0.4, 0.5]}
- name: complete of no rows
  input: {x: [1]}
  steps: "- filter: x > 1\n- complete: x"
  expect: {x: []}
- name: complete refuses a step that dates cannot take
  input: {"d::date": ["2024-01-01"]}
  steps: "- complete: {column: d, step: 36 hours}"
  fails: check
  says: has no steps of 36 hours
- name: complete refuses to make rows without end
  input: {x: [0, 1000000000000]}
  steps: "- complete: x"
  fails: run
  says: take a larger step
- name: a bin holds its lower edge, and its labels have their own order
  input: {km: [500, 1500, 0, null, -1]}
  steps: "- bin: {column: km, edges: [0, 500, 1500], labels: [short, long], into: band}\n- sort: band"
  expect: {km: [0, 500, 1500, null, -1], band: [short, long, null, null, null]}
- name: bins with an open end and default labels
  input: {x: [0.25, 99.0]}
  steps: "- bin: {column: x, edges: [0, 0.5, inf]}"
  expect: {x: [0.25, 99.0], x_bin: ["[0, 0.5)", "[0.5, inf)"]}
- name: bins of dates
  input: {"d::date": ["2024-01-31", "2024-02-01"]}
  steps: "- bin: {column: d, edges: [2024-01-01, 2024-02-01], labels: [january], into: d}"
  expect: {d: [january, null]}
- name: edges must rise
  input: {x: [1]}
  steps: "- bin: {column: x, edges: [5, 1]}"
  fails: check
  says: must rise
- name: each range needs a label
  input: {x: [1]}
  steps: "- bin: {column: x, edges: [0, 1, 2], labels: [a]}"
  fails: check
  says: 3 edges make 2 ranges
