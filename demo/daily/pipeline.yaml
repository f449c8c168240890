# A shop's nightly load into a DuckDB warehouse. demo/daily/run.py plays three days of it.
environment:
  shop: sqlite:///out/shop.db
  warehouse: duckdb:///out/warehouse.duckdb

pipeline:
  - raw:
      - replicate: {from: "${shop}", to: "${warehouse}", tables: ["*", "!tmp_*"], schema: raw, cursor: updated_at}

  - refunds:
      - read: {path: out/inbox/*.csv, source: file}
        incremental: files
      - check: amount > 0
      - write: {database: "${warehouse}", table: raw.refunds, mode: append}

  - customer_history:
      - read: {database: "${warehouse}", table: raw.customers}
      - write:
          database: ${warehouse}
          table: marts.customer_history
          mode: history
          key: id
          at: updated_at
          new_columns: add

  - revenue:
      - read:
          database: ${warehouse}
          query: |
            select city, sum(orders.amount - coalesce(refunded, 0)) as revenue
            from raw.orders
            join raw.customers on customers.id = customer_id
            left join (select order_id, sum(amount) as refunded from raw.refunds group by 1) on order_id = orders.id
            group by city order by city
      - write: {database: "${warehouse}", table: marts.revenue, mode: replace}
