# Kedro logs to standard output, where the answer goes.
version: 1
root: {level: WARNING}
