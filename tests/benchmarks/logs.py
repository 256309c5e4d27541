"""Logs on which defaults are chosen: generated ones, and hold-outs cut from the real samples' training files.

Each generator returns the training rows and the test rows, both with the label `y`.
"""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

START = pd.Timestamp("2024-03-04")


def draw_zipf(rng, levels, rows, power=1.0):
    """Return `rows` Zipf-distributed codes below `levels`, whose order is independent of their frequency."""
    probabilities = 1 / np.arange(1, levels + 1) ** power
    return rng.permutation(levels)[rng.choice(levels, rows, p=probabilities / probabilities.sum())]


def draw_effect(rng, deviation, *columns):
    """A normal draw for each combination of the columns' values."""
    cell = np.unique(np.column_stack(columns), axis=0, return_inverse=True)[1].ravel()
    return rng.normal(0, deviation, cell.max() + 1)[cell]


def draw_labels(rng, score, rate):
    low, high = -40.0, 40.0
    for _ in range(40):
        probability = 1 / (1 + np.exp(-score - (middle := (low + high) / 2)))
        low, high = (middle, high) if probability.mean() < rate else (low, middle)
    return (rng.random(len(score)) < probability).astype(int)


def cut(table, training_count):
    return table.iloc[:training_count], table.iloc[training_count:]


def format_timestamps(seconds):
    return (START + pd.to_timedelta(seconds, unit="s")).astype(str)


def generate_usage(training_count, seed=0):
    """Apps opened, each beside two that were not: users keep to their own apps, some at their own times of day."""
    rng, opened, users, apps = np.random.default_rng(seed), (training_count + 30_000) // 3, 400, 2000
    user, daytime, weekday = draw_zipf(rng, users, opened, 0.7), *rng.integers(7, size=(2, opened))
    popularity, affinity = (
        np.log(1 / np.arange(1, apps + 1)),
        rng.normal(size=(users, 4)) @ rng.normal(size=(4, apps)),
    )
    owned = np.argsort(-(popularity + 0.4 * affinity + rng.gumbel(size=(users, apps))), axis=1)[:, :40]
    preference = rng.normal(0, 1.2, (users, 1, 40)) + rng.normal(0, 0.8, (users, 7, 40))
    app = owned[user, (preference[user, daytime] + rng.gumbel(size=(opened, 40))).argmax(axis=1)]
    app = np.r_[app, rng.integers(apps, size=2 * opened)]
    city = np.where(rng.random(opened) < 0.6, draw_zipf(rng, 120, users)[user], 0)
    context = {"user": user, "daytime": daytime, "weekday": weekday, "weekend": weekday // 5, "city": city}
    context |= {"weather": draw_zipf(rng, 9, opened), "country": draw_zipf(rng, 40, users)[user]}
    table = pd.DataFrame({name: [f"{name[0]}{v}" for v in np.tile(values, 3)] for name, values in context.items()})
    table = table.assign(item=rng.permutation(apps)[app], paid=(app % 7 == 6) * 1, y=np.arange(len(app)) < opened)
    return cut(table.astype({"y": int}).sample(frac=1, random_state=seed), training_count)


def generate_fraud(training_count, seed=0, by_time=True):
    """Clicks over four days, 0.25% of which lead to an install. Addresses are numbered as they first appear."""
    rng, rows = np.random.default_rng(seed), training_count + 150_000
    app, os_, device = draw_zipf(rng, 160, rows, 1.3), draw_zipf(rng, 120, rows, 1.4), draw_zipf(rng, 80, rows, 3)
    channel = draw_zipf(rng, 160, 160 * 8, 0.6).reshape(160, 8)[app, rng.geometric(0.4, rows).clip(1, 8) - 1]
    ip = np.minimum(rng.pareto(0.6, rows) * 3000, rng.integers(300_000, size=rows)).astype(int)
    seconds = np.sort(rng.integers(4 * 86_400, size=rows))
    score = draw_effect(rng, 1.3, app) - 0.8 * np.log(np.bincount(app)[app]) + draw_effect(rng, 0.9, channel)
    score += draw_effect(rng, 0.8, app, channel) + draw_effect(rng, 0.5, os_) + draw_effect(rng, 0.8, device)
    score += draw_effect(rng, 0.5, ip) + 1.0 * (ip > 120_000) + 0.3 * np.sin(seconds / 86_400 * 2 * np.pi)
    table = pd.DataFrame({"ip": ip, "app": app, "device": device, "os": os_, "channel": channel})
    table = table.assign(click_time=format_timestamps(seconds), y=draw_labels(rng, score, 0.0025))
    if not by_time:
        return cut(table.sample(frac=1, random_state=seed), training_count)
    early, late = cut(table, rows // 2)
    return early.sample(training_count, random_state=seed).sort_index(), late


def generate_crossed(training_count, seed=0):
    """Twelve categorical columns, whose pairs and triples matter more than they do alone."""
    rng, rows = np.random.default_rng(seed), training_count + 20_000
    c = [draw_zipf(rng, levels, rows, 0.8) for levels in (3, 5, 8, 12, 20, 30, 50, 100, 200, 500, 2000, 10)]
    score = sum(draw_effect(rng, 0.3, column) for column in c[:10])
    for members, deviation in {(2, 5): 0.9, (1, 7): 0.7, (3, 4): 0.6, (0, 1, 3): 0.7, (0, 2, 5): 0.5}.items():
        score += draw_effect(rng, deviation, *(c[member] for member in members))
    score += 0.4 * (rng.normal(size=(50, 3))[c[6]] * rng.normal(size=(200, 3))[c[8]]).sum(axis=1)
    table = pd.DataFrame({f"f{index}": [f"v{v}" for v in column] for index, column in enumerate(c)})
    return cut(table.assign(y=draw_labels(rng, score, 0.2)), training_count)


def numeric(training_count, seed=0):
    """Skewed and correlated numbers with curves, steps, products and gaps, and three categorical columns."""
    rng, rows = np.random.default_rng(seed), training_count + 20_000
    x = rng.normal(size=(16, rows)) + 0.6 * rng.normal(size=rows)
    month, region, visitor = (draw_zipf(rng, levels, rows) for levels in (10, 40, 3))
    score = np.tanh(2 * x[0]) + 0.5 * np.abs(x[1]) + 0.8 * (x[2] > 1) - 0.3 * x[3] + 0.4 * np.sin(2 * x[4])
    score += 0.6 * np.tanh(x[5] * x[6]) + 1.2 * ((x[7] > 0.5) & (x[0] < 0)) + x[8] * draw_effect(rng, 0.3, month)
    score += draw_effect(rng, 0.5, month) + draw_effect(rng, 0.3, region) + draw_effect(rng, 0.3, visitor)
    columns = {f"x{i}": (np.exp(v).round(2), v.round(3), np.exp(v + 1).astype(int))[i % 3] for i, v in enumerate(x)}
    table = pd.DataFrame(columns).assign(x4=lambda table: table.x4.mask(rng.random(rows) < 0.2))
    table = table.assign(month=[f"m{v}" for v in month], region=region, visitor=[f"v{v}" for v in visitor])
    return cut(table.assign(y=draw_labels(rng, score, 0.12)), training_count)


def generate_retail(training_count, seed=0):
    """Offers over six weeks: customers differ and have their categories, and offers come, fade and go."""
    rng, rows = np.random.default_rng(seed), training_count * 4 // 3
    seconds = np.sort(rng.integers(42 * 86_400, size=rows))
    day, customer = seconds // 86_400, draw_zipf(rng, max(100, training_count // 15), rows, 0.6)
    age = rng.geometric(0.15, rows)
    offer = (day - age + 100) * 6 + draw_zipf(rng, 6, rows)
    category, price = offer * 7919 % 13, np.exp(2 + draw_effect(rng, 0.7, offer)).round(2)
    discount, store = rng.choice([0, 0.1, 0.2, 0.4], rows), customer * 31 % 25
    score = draw_effect(rng, 0.8, customer) + draw_effect(rng, 0.8, customer, category) + draw_effect(rng, 0.5, offer)
    score += draw_effect(rng, 0.4, category) - 0.3 * np.log(price) + discount * (2 + draw_effect(rng, 1.5, category))
    score += 0.3 * (day % 7 > 4) + draw_effect(rng, 0.5, customer, day // 10) + draw_effect(rng, 0.1, day) - 0.03 * age
    table = pd.DataFrame(
        {"date": format_timestamps(seconds), "customer_id": customer, "offer_id": offer, "category": category}
    )
    return cut(
        table.assign(price=price, discount=discount, store=store, y=draw_labels(rng, score, 0.1)), training_count
    )


def read_real_sample(name):
    directory = Path(os.environ["ZOO_REAL_DATA"], name)
    table = pd.read_csv(next(directory.glob("train*")), dtype=str, keep_default_na=False)
    return table.rename(columns={"click": "y", "label": "y"}).astype({"y": int}).drop(columns="id", errors="ignore")


def split_criteo(training_count, positives=1.0, seed=0):
    """`positives` is the share of them that is kept."""
    table = read_real_sample("criteo").sample(frac=1, random_state=seed)
    return cut(table[(table.y == 0) | (np.random.default_rng(seed).random(len(table)) < positives)], training_count)


def split_avazu(training_count=None):
    """Days 21 to 25, or `learn` rows of them, and days 26 to 28."""
    table = read_real_sample("avazu_10day")
    early = table[table.hour < "141026"]
    return early.sample(training_count or len(early), random_state=0).sort_index(), table[table.hour >= "141026"]


def generate_baskets(training_count):
    """Real purchases, each beside two items that are drawn evenly from the thousand best sellers."""
    log = pd.read_csv(Path(os.environ["ZOO_REAL_DATA"], "repeat_journey", "user_log_format1.csv.gz"))
    log = log[log.item_id.isin(log.item_id.value_counts().index[:1000]) & (log.user_id % 8 == 0)]
    items = log.drop_duplicates("item_id")[["item_id", "cat_id", "seller_id"]]
    bought = log.sample((training_count + 20_000) // 3, random_state=0).assign(y=1)[["user_id", *items, "y"]]
    negatives = items.sample(2 * len(bought), replace=True, random_state=0).assign(
        user_id=np.tile(bought.user_id, 2), y=0
    )
    return cut(pd.concat([bought, negatives]).sample(frac=1, random_state=0), training_count)


GENERATED = {
    "usage 30k": partial(generate_usage, 30_000),
    "fraud 60k": partial(generate_fraud, 60_000),
    "fraud 60k, shuffled": partial(generate_fraud, 60_000, 1, by_time=False),
    "crossed 15k": partial(generate_crossed, 15_000),
    "crossed 2k": partial(generate_crossed, 2000, 1),
    "numeric 10k": partial(numeric, 10_000),
    "numeric 1k": partial(numeric, 1000, 1),
    "retail 20k": partial(generate_retail, 20_000),
}
HELD_OUT = {
    "criteo 4.5k": partial(split_criteo, 4500),
    "criteo 1k": partial(split_criteo, 1000, seed=1),
    "criteo 3k, rare": partial(split_criteo, 3000, 0.15, 2),
    "avazu 5k": split_avazu,
    "avazu 1.5k": partial(split_avazu, 1500),
    "avazu hour 5k": lambda: cut(read_real_sample("avazu_head"), 5000),
    "baskets 20k": partial(generate_baskets, 20_000),
}
