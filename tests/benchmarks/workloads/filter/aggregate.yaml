environment:
  file: lineitem.csv
pipeline:
  - read: data/${file}
  - filter: l_shipdate <= date '1998-09-02'
  - aggregate:
      by: [l_returnflag, l_linestatus]
      quantity: sum(l_quantity)
      revenue: sum(l_extendedprice * (1 - l_discount))
      discount: avg(l_discount)
      lines: count(*)
  - sort: [l_returnflag, l_linestatus]
