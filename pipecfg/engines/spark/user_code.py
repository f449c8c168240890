"""What the user's own code needs of Spark. `engines/workers.py` documents these functions."""

from pipecfg.engines.spark.dataframes import to_dataframe
from pipecfg.engines.spark.errors import translated
from pipecfg.engines.spark.per_record import apply, pickled, portable
from pipecfg.engines.spark.session import spark

__all__ = ["apply", "pickled", "portable", "spark", "to_dataframe", "translated"]
