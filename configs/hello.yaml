description: A pipeline needs no table. Each step gets the output of the one before.
pipeline:
  - use: world
  - use: Hello, ${previous}!
