"""What pandas users type, and what to write in its place. These words are never accepted, only explained."""

_WINDOW = "derive: {x: %s over (partition by k order by day)}"

# By the name of a pandas method: a step that does its work.
STEPS = {
    name: step
    for names, step in {
        "groupby group_by agg": "aggregate: {by: k, total: sum(x)}",
        "value_counts": "aggregate: {by: k, n: count(*)}",
        "merge": "join: {table: 'context:other', on: id, how: left}",
        "merge_asof": "join: {table: 'context:other', asof: day, how: left}",
        "concat append": "union: ['context:other']",
        "dropna": "filter: x is not null",
        "query where loc": "filter: x > 5 and k = 'a'",
        "fillna": "fill: {x: 0}",
        "ffill": _WINDOW % "last_value(x ignore nulls)",
        "assign eval": "derive: {gross: net * 1.19}",
        "cumsum": _WINDOW % "sum(x)",
        "shift": _WINDOW % "lag(x)",
        "sort_values": "sort: [k, x desc]",
        "head": "limit: 5",
        "drop_duplicates unique": "distinct: [k]",
        "astype": "cast: {x: float}",
        "to_datetime": "cast: {x: date}",
        "pivot_table crosstab": "pivot: {index: k, columns: year, values: x, aggregate: sum}",
        "melt": "unpivot: {index: k}",
        "json_normalize": "unnest: address",
        "read_csv read_excel read_parquet read_json": "read: orders.csv",
        "read_sql": "read: {database: 'sqlite:///shop.db', table: orders}",
        "to_csv to_excel to_parquet to_json": "write: out/orders.csv",
        "to_sql": "write: {database: 'sqlite:///shop.db', table: orders}",
    }.items()
    for name in names.split()
}

# By strategy and pandas' argument.
ARGUMENTS = {
    (strategy, name): advice
    for strategy, arguments in {
        "sort": {
            "ascending": "write `desc` after the column: sort: [k, x desc]",
            "na_position": "write: sort: x nulls first",
        },
        "join": {
            "left_on right_on": "write: on: {left_name: right_name}",
            "right": "write: table: 'context:other'",
            "suffixes": "leave it out: a name that clashes gets `_right`",
            "validate": "write: expect: many-to-one",
        },
        "rename": {"columns": "write the names directly: rename: {old: new}"},
        "distinct": {"subset": "write: distinct: [k]", "keep": "the first row is kept, so `sort` before it"},
        "drop": {"axis": "leave it out: `drop` removes columns, and `filter` rows"},
        "pivot": {"aggfunc": "write: aggregate: sum", "fill_value": "add a `fill` step after it"},
        "unpivot": {
            "id_vars": "write `index`",
            "value_vars": "write `columns`",
            "var_name": "write `name`",
            "value_name": "write `value`",
        },
        "read": {
            "sep delimiter": "write `separator`",
            "sheet_name": "write `sheet`",
            "skiprows": "write `skip`",
            "na_values": "write `nulls`",
            "dtype": "write: types: {zip: text}",
            "parse_dates": "leave it out: dates are found unasked",
            "usecols": "add a `select` step after it, and only those columns are read",
            "nrows": "add a `limit` step after it",
        },
        "write": {
            "index": "leave it out: row numbers are never written",
            "sep": "write `separator`",
            "sheet_name": "write `sheet`",
            "if_exists": "write `mode`",
        },
    }.items()
    for names, advice in arguments.items()
    for name in names.split()
}

# By strategy and pandas' value of an argument.
VALUES = {
    ("join", "outer"): "full",
    **dict.fromkeys([("cast", "int"), ("cast", "int64"), ("cast", "Int64")], "integer"),
    **dict.fromkeys([("cast", "str"), ("cast", "string"), ("cast", "object")], "text"),
    ("cast", "float64"): "float",
    ("cast", "bool"): "boolean",
    ("cast", "datetime64[ns]"): "timestamp",
}

# A pattern in an expression, outside quotes, and what replaces it.
EXPRESSIONS = {
    r"\s*&&?+\s*+(?![\d$])": " and ",  # before a number, it may well be meant for bits
    r"\s*(?<!\|)\|(?!\|)\s*+(?![\d$])": " or ",
    r"(?:^|(?<=\()|(?<=and )|(?<=or ))~\s*": "not ",
    r"\bdf\.(?=\w)": "",
    r"\.(?:isna|isnull)\(\)": " is null",
    r"\.(?:notna|notnull)\(\)": " is not null",
    r"\.isin\(\[([^\]]*)\]\)": r" in (\1)",
}
