"""What the user's own code needs of Spark. `engines/workers.py` documents these functions."""

from pipecfg.engines.spark.dataframes import from_dataframe, to_dataframe
from pipecfg.engines.spark.errors import translate_errors
from pipecfg.engines.spark.per_record import map_records, picklable_or, pickle_by_value
from pipecfg.engines.spark.session import spark

__all__ = [
    "from_dataframe",
    "map_records",
    "picklable_or",
    "pickle_by_value",
    "spark",
    "to_dataframe",
    "translate_errors",
]
