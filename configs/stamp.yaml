description: A PDF is loaded, stamped by a function in pdf.py, and saved.
strategies: [pdf.py]
pipeline:
  - load: data/reminder.pdf
  - pdf.stamp: {text: OVERDUE}
  - save: out/
  - use: ${previous.name} is stamped
