name: Quarterly rebates
description: What each cafe bought from a coffee roastery, and the rebate that it has earned.

environment:
  since: 2025-01-01
strategies: [steps.py]

pipeline:
  - cafes:
      - read: data/cafes.csv
      - check: {unique: id}

  - coffees:
      - read: data/coffees.csv

  - orders:
      - read: data/orders/*.csv
      - check:
          unique: order_id
          rules: kg > 0
          references:
            - {table: "context:cafes", on: {cafe_id: id}}
            - {table: "context:coffees", on: coffee}
      - filter: status = 'delivered' and ordered >= ${since}

  - report:
      - use: context:orders
      - join: {table: "context:coffees", on: coffee, expect: many-to-one}
      - join: {table: "context:cafes", on: {cafe_id: id}}
      - aggregate:
          by: [cafe, city]
          orders: count(*)
          spent: sum(kg * price_per_kg)
      - add_rebate:                       # from steps.py
          bands: {500: 0.02, 1000: 0.05}
      - sort: spent desc
      - show
      - write: out/report.csv

tests:
  - name: each rate applies only within its band
    given:
      orders:
        - {cafe_id: 1, coffee: Huila, kg: 30}
        - {cafe_id: 1, coffee: Huila, kg: 30}
        - {cafe_id: 2, coffee: Huila, kg: 5}
      data/coffees.csv: [{coffee: Huila, price_per_kg: 20}]
      cafes: [{id: 1, cafe: Large, city: Leeds}, {id: 2, cafe: Small, city: York}]
    expect:
      - {cafe: Large, city: Leeds, orders: 2, spent: 1200, rebate: 20}
      - {cafe: Small, city: York, orders: 1, spent: 100, rebate: 0}
