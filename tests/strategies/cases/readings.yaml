# Columns whose order and arithmetic depend on more than their type: money, percentages, codes, categories and zones.
- name: money is ordered and added by its value
  input: &fees |
    id,shop,amount,fee,code
    1,a,"$1,200.50",12%,007
    2,b,$90.00,7%,010
    3,a,($45.00),0.5%,9
    4,b,,100%,
  steps: "- aggregate: {most: max(amount), least: min(amount), total: sum(amount), fee: max(fee), code: max(code)}"
  expect: {most: [1200.5], least: [-45.0], total: [1245.5], fee: [1.0], code: [10]}
- name: a sort keeps the spelling
  input: *fees
  steps: "- sort: amount\n- select: [amount, fee]"
  expect: {amount: [($45.00), $90.00, "$1,200.50", null], fee: [0.5%, 7%, 12%, 100%]}
- name: a reading follows a column that is renamed, filtered and made distinct
  input: *fees
  steps: "- rename: {fee: rate}\n- filter: id < 4\n- distinct: rate\n- sort: rate desc\n- derive: {half: rate / 2}\n- select: [id, half]"
  expect: {id: [1, 2, 3], half: [0.06, 0.035, 0.0025]}
- name: a code is text beside text, and a number beside a number
  input: *fees
  steps: "- filter: code > 8\n- derive: {is_ten: code = '10', is_written: code = '010'}\n- select: [code, is_ten, is_written]"
  expect: {code: ["010", "9"], is_ten: [false, false], is_written: [true, false]}
- name: the rows that are filtered out still give the convention
  input: "id;price\n1;1.200,50 €\n2;1.200 €\n3;950 €\n"
  steps: "- filter: id > 1\n- aggregate: {total: sum(price)}"
  expect: {total: [2150.0]}
- name: a cast takes the convention of the whole file
  input: "id;price\n1;1.200,50 €\n2;1.200 €\n"
  steps: "- filter: id = 2\n- cast: {price: integer}"
  expect: {id: [2], price: [1200]}
- name: codes beyond 64 bits are ordered exactly
  input: "id,code\n1,100000000000000000001\n2,99999999999999999999\n3,100000000000000000000\n"
  steps: "- sort: code\n- select: id"
  expect: {id: [2, 3, 1]}
- name: a reading crosses a join
  input: "id,k\n1,x\n2,y\n"
  other: &prices "k,price\nx,$100\ny,$20\n"
  steps: "- join: {table: 'context:other', on: k}\n- sort: price"
  expect: {id: [2, 1], k: [y, x], price: [$20, $100]}
- name: a reading crosses a union
  input: "k,price\nz,$3.50\n"
  other: *prices
  steps: "- union: ['context:other']\n- sort: price"
  expect: {k: [z, y, x], price: [$3.50, $20, $100]}
- name: stacked currencies have no order
  input: "k,price\nz,€3\n"
  other: *prices
  steps: "- union: ['context:other']\n- sort: price"
  fails: check
  says: different ways or units
  line: 2
- name: a choice between two columns is read as they are
  input: "id,offer,list\n1,$100,$120\n2,,$20.50\n"
  steps: "- derive: {price: 'coalesce(offer, list)'}\n- aggregate: {most: max(price)}"
  expect: {most: [100.0]}
- name: a choice between two currencies has no order
  input: "id,offer,list\n1,€100,$120\n2,,$20.50\n"
  steps: "- derive: {price: 'coalesce(offer, list)'}\n- sort: price"
  fails: check
  says: different ways or units
  line: 2
- name: a reading crosses nullif
  input: *fees
  steps: "- derive: {amount: \"nullif(amount, '($45.00)')\"}\n- aggregate: {most: max(amount), least: min(amount)}"
  expect: {most: [1200.5], least: [90.0]}
- name: gaps that are filled with zero leave the reading
  input: *fees
  steps: "- fill: {amount: 0, code: 0}\n- sort: amount\n- select: [amount, code]"
  expect: {amount: [($45.00), "0", $90.00, "$1,200.50"], code: ["9", "0", "010", "007"]}
- name: a zero may be spelled as its column is
  input: "id,price,rate,euros\n1,$100,12%,\"1.200,50 €\"\n2,,,\n3,$20.50,7%,\"95,00 €\"\n"
  steps: "- fill: {price: $0.00, rate: 0, euros: '0,00 €'}\n- aggregate: {p: max(price), r: max(rate), e: max(euros), z: min(rate)}"
  expect: {p: [100.0], r: [0.12], e: [1200.5], z: [0.0]}
- name: a reading crosses a list
  input: *fees
  steps: "- aggregate: {by: shop, fees: list(fee)}\n- explode: fees\n- sort: fees"
  expect: {shop: [a, b, a, b], fees: [0.5%, 7%, 12%, 100%]}
- name: a reading crosses a window
  input: *fees
  steps: "- derive: {before: lag(fee) over (order by id)}\n- sort: before\n- select: id"
  expect: {id: [4, 3, 2, 1]}
- name: a reading crosses a pivot
  input: "code,year,paid\n010,a,$100\n9,a,$20\n007,a,$3\n"
  steps: "- pivot: {index: code, columns: year, values: paid}\n- sort: code\n- derive: {twice: a * 2}"
  expect: {code: ["007", "9", "010"], a: [$3, $20, $100], twice: [6, 40, 200]}
- name: a reading crosses an unpivot
  input: "id,a,b\n1,$100,$20\n"
  steps: "- unpivot: {index: id}\n- sort: value"
  expect: {id: [1, 1], name: [b, a], value: [$20, $100]}
- name: a reading crosses a query
  input: *fees
  steps: "- sql: select id, fee from input where amount > 0\n- sort: fee"
  expect: {id: [2, 1], fee: [7%, 12%]}
- name: a reading crosses a check
  input: *fees
  steps: "- check: {rules: fee <= 1, unique: code}\n- sort: fee desc\n- limit: 1\n- select: id"
  expect: {id: [4]}
- name: text that an expression has made is plain
  input: *fees
  steps: "- derive: {fee: trim(fee)}\n- aggregate: {last: max(fee)}"
  expect: {last: [7%]}
- name: an odd cell makes no order alphabetical
  input: "id,amount\n1,$100\n2,$20\n3,soon\n4,$3\n"
  steps: "- filter: id <> 3\n- sort: amount"
  fails: check
  says: would be alphabetical.*soon
  line: 2
- name: two currencies are not added
  input: "id,amount\n1,$100\n2,€20\n3,$3\n"
  steps: "- aggregate: {total: sum(amount)}"
  fails: check
  says: has values in \$, but also
- name: a guessed float with two spellings is no key
  input: "id,version\n1,2.4\n2,2.40\n"
  steps: "- filter: id > 0\n- distinct: version"
  fails: check
  says: both 2.4 and 2.40
  line: 2
- name: nor is one that two tables spell differently
  input: "id,version\n1,2.4\n2,inf\n"
  other: "version,name\n2.40,x\n"
  steps: "- join: {table: 'context:other', on: version}"
  fails: check
  says: both 2.4 and 2.40
- name: a cast confirms a guessed float
  input: "id,version\n1,2.4\n2,2.40\n"
  steps: "- cast: {version: float}\n- distinct: version"
  expect: {id: [1], version: [2.4]}
- name: ordered categories sort and compare in their order
  input: &bands {id: [1, 2, 3, 4], "band::low < mid < high < top": [high, low, null, mid], "kind::category": [z, a, z, m]}
  steps: "- filter: band >= 'mid'\n- sort: band"
  expect: {id: [4, 1], band: [mid, high], kind: [m, z]}
- name: ordered categories keep their order through a group
  input: *bands
  steps: "- aggregate: {by: kind, best: max(band)}\n- sort: best desc"
  expect: {kind: [z, m, a], best: [high, mid, low]}
- name: a label that ordered categories lack has no place
  input: *bands
  steps: "- filter: band > 'none'"
  fails: check
  says: low < mid < high < top
- name: times keep their zone
  input: {id: [1, 2], "at::Asia/Tokyo": ["2024-01-01 00:30", "2023-12-31 23:30"]}
  steps: "- sort: at\n- derive: {year: year(at)}"
  expect: {id: [2, 1], "at::Asia/Tokyo": ["2023-12-31 23:30", "2024-01-01 00:30"], year: [2023, 2024]}
- name: times with offsets are instants
  input: "id,at\n1,2024-10-27T02:30:00+01:00\n2,2024-10-27T02:45:00+02:00\n"
  steps: "- sort: at\n- derive: {hour: hour(at)}\n- select: [id, hour]"
  expect: {id: [2, 1], hour: [0, 1]}
- name: the key of a full join is read as both tables spell it
  input: "rate,a\n7%,x\n"
  other: "rate,b\n$5,y\n"
  steps: "- join: {table: 'context:other', on: rate, how: full}\n- sort: rate"
  fails: check
  says: different ways or units
  line: 2
- name: the key of a full join holds the values of both tables
  input: "price,a\n$10,x\n"
  other: "price,b\n$9.50,y\n"
  steps: "- join: {table: 'context:other', on: price, how: full}\n- sort: price\n- select: price"
  expect: {price: [$9.50, $10]}
- name: describe says why a column is text
  input: "n,price,f\n1,$5,2.4\n2,$1,2.40\nsoon,$3,1.5\n4,$7,1.25\n"
  steps: "- describe\n- select: [median, commonest, why_text]"
  expect:
    median: [null, 4.0, 1.95]
    commonest: [null, null, 2.4 (2)]
    why_text: ["column 'n' is text because of 'soon' (input.csv, line 4)", a number would lose its $; calculations read it by value, null]
