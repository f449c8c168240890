name: Quarterly rebates
description: What each cafe bought from a coffee roastery, and the rebate that it has earned.

environment:
  since: 2025-01-01
strategies: [steps.py]

pipeline:
  - cafes:
      - read: data/cafes.csv
      - check: {unique: id}

  - invoices:
      - read: data/invoices/*.csv         # each with a title, $ signs and a totals row
      - check:
          unique: invoice
          references: {table: "context:cafes", on: {cafe_id: id}}
      - filter: date >= ${since}
      - join: {table: "context:cafes", on: {cafe_id: id}}
      - select: [invoice, date, cafe, city, coffee, kg, amount]

  - summary:
      - use: context:invoices
      - aggregate: {by: [cafe, city], kg: sum(kg), spent: sum(amount)}
      - add_rebate:                       # from steps.py
          bands: {1500: 0.02, 3000: 0.05}
      - sort: spent desc
      - show
      - derive: {share: spent / sum(spent) over ()}

  - report:
      - write:
          path: out/rebates.xlsx
          sheets:
            Summary:
              table: context:summary
              title: Sales and rebates by cafe
              formats: {spent: "$#,##0.00", rebate: "$#,##0.00", share: "0.0%"}
              totals: [kg, spent, rebate]
              chart: {kind: bar, x: cafe, y: spent, x_label: "", y_label: Spent, horizontal: true}
            Invoices:
              table: context:invoices
              formats: {amount: "$#,##0.00"}
              totals: [kg, amount]

tests:
  - name: each rate applies only within its band
    job: summary
    given:
      invoices:
        - {cafe: Large, city: Leeds, kg: 100, amount: 2000}
        - {cafe: Large, city: Leeds, kg: 100, amount: 2000}
        - {cafe: Small, city: York, kg: 50, amount: 1000}
    expect:
      - {cafe: Large, city: Leeds, kg: 200, spent: 4000, rebate: 80, share: 0.8}
      - {cafe: Small, city: York, kg: 50, spent: 1000, rebate: 0, share: 0.2}
