"""The standard strategies: plain functions, by subject. To add one, write it and list it here."""

SUBJECTS = {
    "files": ("read", "write"),
    "columns": ("select", "drop", "rename", "derive", "fill", "unnest", "cast"),
    "rows": ("filter", "sort", "limit", "distinct", "explode"),
    "combine": ("join", "union", "sql"),
    "matching": ("match",),
    "comparing": ("compare",),
    "groups": ("aggregate", "pivot", "unpivot", "describe"),
    "series": ("complete", "bin"),
    "checks": ("check",),
    "databases": ("insert", "execute"),
    "replicate": ("replicate",),
    "charts": ("plot",),
    "content": ("load", "save"),
    "web": ("request",),
    "basics": ("use", "log", "show", "now", "stop", "fail", "run_pipeline", "emit"),
}
STANDARD = {name: f"{__name__}.{subject}" for subject, names in SUBJECTS.items() for name in names}
RESOURCE_TYPES = {"properties": f"{__name__}.basics", "database": f"{__name__}.databases"}
