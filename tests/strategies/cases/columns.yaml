- name: select orders, ignores case, and takes a number as a name
  input: {ID: [1], 2024: [2], z: [3]}
  steps: "- select: [2024, id]"
  expect: {2024: [2], ID: [1]}
- name: select splits at commas unless a column is called so
  input: {a: [1], b: [2], "a, b": [3]}
  steps: "- select: b, a, A\n- union: [[{'a, b': 4}]]\n- select: a, b"
  expect: {"a, b": [null, 4]}
- name: an exact name wins over one in another case
  input: {ab: [1], AB: [2]}
  steps: "- select: AB"
  expect: {AB: [2]}
- name: a name that fits two columns is refused
  input: {ab: [1], AB: [2]}
  steps: "- select: Ab"
  fails: check
  says: could be 'ab' or 'AB'
- name: an unknown column is found at its own line
  input: {amount: [1], id: [1]}
  steps: "- limit: 1\n- select:\n    - id\n    - amuont"
  fails: check
  says: Did you mean 'amount'
  line: 4
- name: odd names pass through every column step
  input: {"*": [1, null], "^a$": [2, 3], a: [0, 0], a.b: [4, 5], input: [6, 7], "x y": [8, 9]}
  steps: |
    - fill: {"*": 0}
    - cast: {"^a$": text, input: float}
    - derive: {"^.*$": '"*" + "a.b" + `x y`'}
    - rename: {a.b: self}
    - drop: [a, x y]
  expect: {"*": [1, 0], "^a$": ["2", "3"], self: [4, 5], input: [6.0, 7.0], "^.*$": [13, 14]}
- name: dropping every column is refused
  input: {a: [1]}
  steps: "- drop: a"
  fails: check
  says: no column would be left
- name: rename swaps, and takes numbers
  input: {a: [1], b: [2], 2023: [3]}
  steps: "- rename: {a: b, b: a, 2023: 2024}"
  expect: {b: [1], a: [2], 2024: [3]}
- name: rename onto another column is refused
  input: {a: [1], b: [2]}
  steps: "- rename: {a: b}"
  fails: check
  says: two columns named 'b'
- name: derive sees the columns above it, and replaces in place
  input: {a: [1, null], b: [10, 20]}
  steps: "- derive: {old: a, a: a + 1, c: a * b, k: 1}"
  expect: {a: [2, null], b: [10, 20], old: [1, null], c: [20, null], k: [1, 1]}
  oracle: select a + 1, b, a, (a + 1) * b, 1 from input
- name: derive replaces a column that it names in another case
  input: {Amount: [1]}
  steps: "- derive: {amount: amount * 2}"
  expect: {Amount: [2]}
- name: a constant alone keeps the number of rows
  input: {a: [1, 2, 3]}
  steps: "- derive: {k: 1}\n- select: k"
  expect: {k: [1, 1, 1]}
- name: narrow numbers do not wrap
  input: {"a::tinyint": [127], "b::utinyint": [0]}
  steps: "- derive: {a: a + a, b: b - 1}"
  expect: {a: [254], b: [-1]}
- name: a mistake in derive is at its own line
  input: {a: [1]}
  steps: "- derive:\n    b: a + 1\n    c: nope + 1"
  fails: check
  says: unknown column 'nope'
  line: 3
- name: a column without values fits any type
  input: {a: [null], k: [1]}
  steps: "- derive: {n: a + 1, s: upper(a), y: year(a)}\n- cast: {a: date}\n- fill: {n: 0, s: x}"
  expect: {a: [null], k: [1], n: [0], s: [x], y: [null]}
- name: cast to every type
  input: {i: ["7", null], f: [1, null], m: [0.1, null], t: [5, null], b: ["true", null], d: ["2024-01-31", null]}
  steps: "- cast: {i: integer, f: float, m: 'decimal(4,2)', t: text, b: boolean, d: date}\n- cast: {d: timestamp}"
  expect: {i: [7, null], f: [1.0, null], "m::decimal(4,2)": [0.1, null], t: ["5", null], b: [true, null], "d::timestamp": ["2024-01-31", null]}
  oracle: select i::bigint, f::double, m::decimal(4,2), t::text, b::boolean, d::timestamp from input
- name: cast does not round
  input: {a: [1.0, 2.6]}
  steps: "- cast: {a: integer}\n- limit: 1"
  fails: run
  says: "'a' cannot become integer unchanged in 1 row.*2\\.6"
- name: cast does not drop the time of day
  input: {"a::timestamp": ["2024-01-31 10:00:00"]}
  steps: "- cast: {a: date}"
  fails: run
  says: cannot become date
- name: an unknown type
  input: {a: [1]}
  steps: "- cast: {a: integr}"
  fails: check
  says: Did you mean 'integer'
- name: fill takes the column's type
  input: {"i::tinyint": [null, 1], f: [null, .nan], s: [null, a], "d::date": [null, "2024-01-01"], b: [null, true], h: [null, 1]}
  steps: "- fill: {i: 1000, f: 0, s: 1.10, d: 2020-02-02, b: false, h: 0.5}"
  expect: {i: [1000, 1], f: [0.0, .nan], s: ["1.10", a], "d::date": ["2020-02-02", "2024-01-01"], b: [false, true], h: [0.5, 1.0]}
- name: fill does not round a value to the column's decimals
  input: {"m::decimal(4,2)": [null, 0.1]}
  steps: "- fill: {m: 0.125}\n- cast: {m: float}"
  expect: {m: [0.125, 0.1]}
- name: fill does not round a large integer
  input: {a: [9007199254740993, null]}
  steps: "- fill: {a: 0.5}"
  fails: run
  says: 9007199254740993.*float
- name: fill with another type is refused
  input: {a: [1, null]}
  steps: "- fill: {a: none}"
  fails: check
  says: "'a' is integer, so it cannot be filled with 'none'"
- name: unnest goes one level down, in place
  input: {r: [{x: 1, in: {y: a}}, null], z: [1, 2]}
  steps: "- unnest: r\n- unnest: r.in"
  expect: {r.x: [1, null], r.in.y: [a, null], z: [1, 2]}
- name: unnest takes odd fields
  steps: "- use: {value: [{r: {'x y': 1, b.c: 2, a: 3, A: 4}}]}\n- unnest: r"
  expect: {r.x y: [1], r.b.c: [2], r.a: [3], r.A: [4]}
- name: unnest of lists says what to do
  input: {r: [[{x: 1}]]}
  steps: "- unnest: r"
  fails: check
  says: explode it first
- name: unnest keeps the rows of records without fields
  steps: "- use: {value: [{r: {}}]}\n- unnest: r\n- aggregate: {rows: count(*)}"
  expect: {rows: [1]}
- name: one column in two spellings is refused
  input: {a: [1]}
  steps: "- rename: {a: x, A: y}"
  fails: check
  says: column 'a' is named twice
- name: fill with a list
  input: {a: [[1], null], b: [[x], null], c: [null, null]}
  steps: "- fill: {a: [], b: [y], c: [1]}"
  expect: {a: [[1], []], b: [[x], [y]], c: [[1], [1]]}
- name: fill does not drop the time of day
  input: {"d::date": [null]}
  steps: "- fill: {d: 2024-01-01 10:00:00}"
  fails: check
  says: "'d' is date, so it cannot be filled"
- name: derive refuses one column in two letter cases
  input: {Amount: [1]}
  steps: "- derive: {amount: Amount * 2}"
  fails: check
  says: spell one column in two ways
- name: one value fills every column that it fits
  input: {n: [1, null], f: [0.5, null], s: [a, null], b: [true, null]}
  steps: "- fill: 0"
  expect: {n: [1, 0], f: [0.5, 0.0], s: [a, null], b: [true, null]}
- name: a fraction fits no integer column, and text no number
  input: {n: [1, null], f: [0.5, null], s: [a, null]}
  steps: "- fill: 0.5\n- fill: '7'"
  expect: {n: [1, null], f: [0.5, 0.5], s: [a, "7"]}
- name: a long case computes each branch for its own rows only
  input: {n: [0, 29, 3, null, 40], s: ["1", "2", x, x, x]}
  steps: |
    - derive:
        x: case when n <> 3 then case n when 0 then s::int + 0 when 1 then s::int + 1 when 2 then s::int + 2 when 3 then s::int + 3 when 4 then s::int + 4 when 5 then s::int + 5 when 6 then s::int + 6 when 7 then s::int + 7 when 8 then s::int + 8 when 9 then s::int + 9 when 10 then s::int + 10 when 11 then s::int + 11 when 12 then s::int + 12 when 13 then s::int + 13 when 14 then s::int + 14 when 15 then s::int + 15 when 16 then s::int + 16 when 17 then s::int + 17 when 18 then s::int + 18 when 19 then s::int + 19 when 20 then s::int + 20 when 21 then s::int + 21 when 22 then s::int + 22 when 23 then s::int + 23 when 24 then s::int + 24 when 25 then s::int + 25 when 26 then s::int + 26 when 27 then s::int + 27 when 28 then s::int + 28 when 29 then s::int + 29 else -1 end end
    - select: x
  expect: {x: [1, 31, null, null, -1]}
- name: select and drop take globs
  input: {id: [1], Q_1: [2], q_2: [3], "w [kg] a": [4], "why?": [5], whys: [6]}
  steps: "- select: [why?, 'q_*', 'w [kg]*', id]\n- drop: 'q_[2-9]'"
  expect: {"why?": [5], Q_1: [2], "w [kg] a": [4], id: [1]}
- name: a glob must match a column
  input: {a: [1], b: [2]}
  steps: "- drop: q_*"
  fails: check
  says: unknown column 'q_\*'
- name: numbers that name columns need quotes
  input: {2024: [200], 2025: [100]}
  steps: "- derive: {change: (2025 - 2024) / 2024 * 100}"
  fails: check
  says: Write "202[45]" for the column
- name: numbers that name columns need quotes in a query
  input: {2024: [200], 2025: [100]}
  steps: "- sql: select 2025 - 2024 as change from input"
  fails: check
  says: Write "202[45]" for the column
- name: numbers that name columns are constants by themselves in a query
  input: {2024: [200], 1: [0]}
  steps: '- sql: select 2024 as year, sum("2024") as total, sum(1) as n from input where 1 = 1 group by 1 limit 1'
  expect: {year: [2024], total: [200], n: [1]}
- name: numbers that name columns, as columns and as numbers
  input: {2024: [200], 2025: [100], 1: [0]}
  steps: |
    - derive: {change: '"2025" - "2024"', year: "${2024}", more: change * (1 + 2)}
    - select: [change, year, more]
  expect: {change: [-100], year: [2024], more: [-300]}
