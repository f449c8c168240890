description: A class as a step, with typed arguments and a typed result.
strategies: [class_step.py]
pipeline:
  - read: data/loans.csv
  - Overdue: {allowed_days: 21}
