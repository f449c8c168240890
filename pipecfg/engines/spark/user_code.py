"""What the user's own code gets of Spark. `tables/workers.py` says what each of these does."""

from pipecfg.engines.spark.dataframes import to_dataframe
from pipecfg.engines.spark.errors import translated
from pipecfg.engines.spark.records import apply, pickled, portable
from pipecfg.engines.spark.session import spark

__all__ = ["apply", "pickled", "portable", "spark", "to_dataframe", "translated"]
