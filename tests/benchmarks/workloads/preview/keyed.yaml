environment:
  air: 1.0  # a higher one changes a seventh of the rows
  without: 0  # another one removes a few, so that the others are no longer at their old places
pipeline:
  - read: data/lineitem.parquet
  - filter: l_suppkey <> ${without}
  - derive: {price: "l_extendedprice * if(l_shipmode = 'AIR', ${air}, 1.0)"}
  - write: out/lines.parquet
