"""Everyday code gives the same answer as steps as it does in a script that starts with `pd.read_csv`."""

import random

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sklearn.cluster import KMeans
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import LabelEncoder, OneHotEncoder, StandardScaler

from pipecfg import PipelineContext

NUMBERS = ["qty", "price"]


def set_in_place(t):
    t.loc[t.qty > 15, "qty"] = 15.5
    t["city"] = t.city.fillna("unknown")
    return t


def loop(t):
    return [row.qty * 2 if row.qty > 10 else -1 for row in t.itertuples()]


# Each keeps the columns, so any idiom can follow it.
CHANGES = {
    "where": lambda t: t.assign(late=np.where(t.qty > 15, "yes", "no")),
    "select": lambda t: t.assign(size=np.select([t.qty < 5, t.qty < 20], ["s", "m"], "l")),
    "mask": lambda t: t[t.qty != 7],
    "negated mask": lambda t: t[~(t.qty > 25)],
    "query": lambda t: t.query("price > 20 or qty.isna()"),
    "dropna": lambda t: t.dropna(subset=["qty"]),
    "fill with the mean": lambda t: t.assign(qty=t.qty.fillna(t.qty.mean())),
    "fill by group": lambda t: t.assign(price=t.price.fillna(t.groupby("city").price.transform("median"))),
    "interpolate": lambda t: t.assign(qty=t.qty.interpolate()),
    "ffill": lambda t: t.ffill(),
    "in place": set_in_place,
    "sort": lambda t: t.sort_values(["city", "price"], ascending=[True, False]),
    "sample": lambda t: t.sample(frac=0.8, random_state=1),
    "duplicates": lambda t: t.drop_duplicates(["city", "qty"]),
    "top of each group": lambda t: t.sort_values("price").groupby("city").head(7),
    "money": lambda t: t.assign(cost=t.money.str.replace(r"[$,]", "", regex=True).astype(float)),
    "text": lambda t: t.assign(city=t.city.str.strip().str.upper()),
    "split": lambda t: t.join(t.code.str.split("-", expand=True).add_prefix("part")),
    "map": lambda t: t.assign(north=t.city.map({"Oslo": 1, "Rome": 0})),
    "cut": lambda t: t.assign(band=pd.cut(t.price, [0, 30, 60, 100], labels=["low", "mid", "high"])),
    "zone": lambda t: t.assign(seen=t.seen.dt.tz_localize("America/New_York")),
    "date parts": lambda t: t.assign(month=t.day.dt.month, weekday=t.day.dt.day_name()),
    "days between": lambda t: t.assign(age=(t.seen.dt.tz_localize(None) - t.day).dt.days),
    "shift": lambda t: t.assign(change=t.qty - t.groupby("city").qty.shift()),
    "rolling": lambda t: t.assign(smooth=t.qty.rolling(3, min_periods=1).mean()),
    "rank": lambda t: t.assign(place=t.qty.rank(method="dense")),
    "log": lambda t: t.assign(log=np.log1p(t.qty), capped=np.clip(t.qty, 2, 9)),
    "merge": lambda t: t.merge(pd.DataFrame({"city": ["Oslo", "Oslo", "Rome"], "zone": [1, 2, 3]}), how="left"),
    "concat": lambda t: pd.concat([t, t.head(3)], ignore_index=True),
    "apply to rows": lambda t: t.assign(big=t.apply(lambda row: "big" if row.qty > 10 else "small", axis=1)),
    "impute": lambda t: t.assign(**dict(zip(NUMBERS, SimpleImputer().fit_transform(t[NUMBERS]).T, strict=True))),
    "train": lambda t: train_test_split(t, random_state=0)[0],
}
ANSWERS = {
    "mean": lambda t: t.qty.mean(),
    "numeric columns": lambda t: list(t.select_dtypes("number")),
    "gaps": lambda t: t.isna().sum(),
    "describe": lambda t: t[NUMBERS].describe(),
    "corr": lambda t: t[NUMBERS].corr(),
    "quantiles": lambda t: t.qty.quantile([0.25, 0.75]),
    "counts": lambda t: t.city.value_counts(dropna=False),
    "nunique": lambda t: t.nunique(),
    "idxmax": lambda t: t.groupby("city").price.sum().idxmax(),
    "rows of the largest": lambda t: t.loc[t.dropna(subset="price").groupby("city").price.idxmax(), ["id", "city"]],
    "nlargest": lambda t: t.nlargest(3, "qty")[["id", "qty"]],
    "named aggregates": lambda t: t.groupby("city").agg(n=("id", "count"), total=("qty", "sum")),
    "column levels": lambda t: t.groupby("city").agg({"qty": ["min", "mean"], "price": "sum"}),
    "two keys": lambda t: t.groupby(["city", "paid"]).size().unstack(fill_value=0),
    "by month": lambda t: t.groupby(t.day.dt.to_period("M")).price.sum(),
    "by year": lambda t: t.groupby(t.seen.dt.year.to_numpy())[["price"]].sum(),
    "resample": lambda t: t.set_index("seen").price.resample("MS").mean(),
    "grouper": lambda t: t.groupby(pd.Grouper(key="day", freq="QE")).qty.sum(),
    "pivot_table": lambda t: t.pivot_table(index="city", columns=t.seen.dt.quarter, values="qty", aggfunc="mean"),
    "crosstab": lambda t: pd.crosstab(t.city, t.qty > 10, normalize="index"),
    "melt": lambda t: t.melt(id_vars="id", value_vars=NUMBERS).dropna(),
    "transpose": lambda t: t[NUMBERS].agg(["min", "max"]).T,
    "qcut": lambda t: t.groupby(pd.qcut(t.price, 3), observed=True).id.count(),
    "dummies": lambda t: pd.get_dummies(t[["id", "city"]]),
    "flag with gaps": lambda t: [int((t.paid == True).sum()), np.where(t.paid == False, 1, 0).sum()],  # noqa: E712
    "flag filled": lambda t: t.paid.fillna(False).astype(bool).mean(),
    "empty column": lambda t: t.note.fillna(0).sum() + t.qty.add(t.note, fill_value=0).sum(),
    "contains": lambda t: t.city.str.contains("o", na=False).sum(),
    "extract": lambda t: t.code.str.extract(r"(?P<letter>\w)-(?P<number>\d+)"),
    "explode": lambda t: t.code.str.split("-").explode().value_counts().sort_index(),
    "dates between": lambda t: t.day.between("2024-02-01", "2024-06-30").sum(),
    "span": lambda t: (t.day.max() - t.day.min()).days,
    "strftime": lambda t: t.day.dt.strftime("%d.%m.%Y").dropna().tolist(),
    "cumsum": lambda t: t.groupby("city").qty.cumsum().tolist(),
    "loop": loop,
    "records": lambda t: t[["id", "qty", "city"]].head(4).to_dict("records"),
    "isnan": lambda t: np.isnan(t[NUMBERS].to_numpy()).sum(axis=0),
    "nanmean": lambda t: np.nanmean(t[["id", *NUMBERS]].values, axis=0),
    "percentile": lambda t: np.nanpercentile(t.qty, 90),
    "histogram": lambda t: np.histogram(t.qty.dropna(), bins=4)[0],
    "polyfit": lambda t: np.polyfit(t.id, t.qty.fillna(0), 1),
    "weighted": lambda t: np.average(t.price.fillna(0), weights=t.qty.fillna(1)),
    "scale": lambda t: StandardScaler().fit_transform(t[NUMBERS]),
    "regression": lambda t: LinearRegression().fit(t[NUMBERS].fillna(0), t.id).coef_,
    "classifier": lambda t: LogisticRegression().fit(t[["id"]], t.qty > 10).coef_,
    "boosting": lambda t: HistGradientBoostingRegressor(max_iter=2).fit(t[NUMBERS], t.id).predict(t[NUMBERS]),
    "clusters": lambda t: KMeans(2, n_init=1, random_state=0).fit_predict(t[NUMBERS].dropna()),
    "one hot": lambda t: OneHotEncoder(sparse_output=False).fit_transform(t[["city"]]),
    "labels": lambda t: LabelEncoder().fit_transform(t.city.dropna()),
}
IDIOMS = CHANGES | ANSWERS


@pytest.fixture(scope="module")
def sales(tmp_path_factory):
    chance = random.Random(1)

    def gappy(value):
        return "" if chance.random() < 0.15 else value

    def row(number):
        day = f"2024-{chance.randint(1, 12):02}-{chance.randint(1, 28):02}"
        numbers = gappy(chance.randint(1, 30)), gappy(round(chance.uniform(1, 99), 2))
        money = gappy(f'"${chance.uniform(1, 3000):,.2f}"')
        words = gappy(chance.choice(["Oslo", "Rome", "Lyon"])), f"{chance.choice('ab')}-{chance.randint(1, 5)}"
        paid, seen = gappy(chance.choice(["True", "False"])), f"{day} {chance.randint(4, 23):02}:30:00"
        return ",".join(map(str, [number, *numbers, money, *words, gappy(day), seen, paid, ""]))

    path = tmp_path_factory.mktemp("idioms") / "sales.csv"
    path.write_text("\n".join(["id,qty,price,money,city,code,day,seen,paid,note", *map(row, range(1, 49)), ""]))
    return path


def script(path):
    return pd.read_csv(path, parse_dates=["day", "seen"])


def as_steps(path, *steps):
    """Return what a last function would get."""
    got = []
    functions = {f"step{place}": each for place, each in enumerate([*steps, got.append]) if callable(each)}
    entries = [f"step{place}" if callable(each) else each for place, each in enumerate([*steps, got.append])]
    with PipelineContext({"pipeline": [{"read": str(path)}, *entries]}) as pc:
        for name, function in functions.items():
            pc.register(function, name=name)
        pc.execute()
    return got[0]


def in_microseconds(frame):
    """Dates come in seconds."""
    frame = frame.astype({name: "datetime64[us]" for name, dtype in frame.dtypes.items() if dtype == "datetime64[s]"})
    return frame.set_axis(frame.index.as_unit("us")) if isinstance(frame.index, pd.DatetimeIndex) else frame


def assert_same(ours, theirs, **leniency):
    assert type(ours) is type(theirs) or leniency
    if isinstance(theirs, pd.DataFrame):
        assert_frame_equal(in_microseconds(ours), in_microseconds(theirs), check_exact=True, **leniency)
    elif isinstance(theirs, pd.Series):
        assert ours.name == theirs.name
        assert_same(ours.to_frame(), theirs.to_frame(), **leniency)
    else:
        np.testing.assert_equal(ours, theirs)


def partners(name, count):
    return [CHANGES[each] for each in random.Random(name).sample(sorted(CHANGES.keys() - {name}), count)]


@pytest.mark.parametrize("name", IDIOMS)
def test_alone(name, sales):
    assert_same(as_steps(sales, IDIOMS[name]), IDIOMS[name](script(sales)))


@pytest.mark.parametrize("count", [1, pytest.param(6, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", IDIOMS)
def test_in_pairs_and_with_a_standard_step_between(name, count, sales):
    for first in partners(name, count):
        assert_same(as_steps(sales, first, IDIOMS[name]), IDIOMS[name](first(script(sales))))
        expected = IDIOMS[name](first(script(sales)).reset_index(drop=True))
        assert_same(as_steps(sales, first, {"limit": 1000}, IDIOMS[name]), expected, check_dtype=False)


LABELLED = {"describe", "corr", "quantiles", "gaps", "nunique", "transpose", "by year"}  # by an index without a name


@pytest.mark.parametrize("name", IDIOMS)
def test_a_standard_step_gets_every_value(name, sales):
    expected = IDIOMS[name](script(sales))
    if not isinstance(expected, pd.DataFrame | pd.Series):
        assert_same(as_steps(sales, IDIOMS[name], {"use": "${previous}"}), expected)
        return
    expected = pd.DataFrame(expected).reset_index(drop=not (name in LABELLED or any(expected.index.names)))
    ours = as_steps(sales, IDIOMS[name], {"limit": 1000})
    assert cells(ours) == cells(expected)


def cells(frame):
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    return [[str(cell) if isinstance(cell, pd.Period | pd.Interval) else cell for cell in row] for row in rows]


def written(tmp_path, content, function):
    (tmp_path / "in.csv").write_text(content)
    as_steps(tmp_path / "in.csv", function, {"write": str(tmp_path / "out.csv")})
    return (tmp_path / "out.csv").read_text()


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t.assign(day=t.day + pd.Timedelta(days=1), due=t.day + pd.Timedelta(days=30)),
        lambda t: t.assign(noon=t.day + pd.Timedelta(hours=12)),
        lambda t: t.assign(wait=t.day - pd.Timestamp("2024-02-01 01:30")),
    ],
)
def test_dates_and_intervals_are_written_as_pandas_writes_them(tmp_path, function):
    ours = written(tmp_path, "k,day\na,2024-01-31\nb,\nc,2024-03-01\n", function)
    assert ours == function(pd.read_csv(tmp_path / "in.csv", parse_dates=["day"])).to_csv(index=False)


def test_timestamps_at_midnight_stay_timestamps(tmp_path):
    content = "day,at\n2024-01-31,2024-01-31 00:00:00\n"
    ours = written(tmp_path, content, lambda t: t.rename(columns={"at": "sent"}))
    assert ours == content.replace("at", "sent")


@pytest.mark.parametrize("between", [[], [{"filter": "n > 0"}]])
def test_categories_arrive_as_from_read_parquet(tmp_path, between):
    sizes = pd.Categorical(["large", "small", None], ["small", "medium", "large"])
    pd.DataFrame({"size": sizes, "n": [1, 2, 3]}).to_parquet(path := tmp_path / "in.parquet")
    assert_frame_equal(as_steps(path, *between), pd.read_parquet(path))
