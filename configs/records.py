def validate(loan, longest):
    if loan["days"] > longest:
        raise ValueError(f"a loan lasts at most {longest} days")


def enrich(loan, stats):
    stats.set("enriched", stats.get("enriched") + 1)
    return {**loan, "weeks": -(-loan["days"] // 7)}


def summarize(*, totals: list[dict], dead: list[dict], stats):
    return {**totals[0], "enriched": stats.get("enriched"), "dead": [loan["_error"] for loan in dead]}
