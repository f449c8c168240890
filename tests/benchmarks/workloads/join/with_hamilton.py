import sys

import loaders
import nodes
from hamilton import driver

results = driver.Builder().with_modules(loaders, nodes).build().execute(["revenue"], inputs={"side": sys.argv[1]})
print(results["revenue"].to_json(orient="records"))
