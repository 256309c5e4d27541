"""Six months of shopping that end in a sale day, in the Tmall contest's formats, with its cardinalities at its size.

A user has sessions at merchants, more often at those of the user's segment, and returns on other days with a
probability that rises with the loyalty of both. The first one or two sessions are at merchants where the user's first
purchase is on the sale day: these are the labelled pairs. Users are sampled in chunks, so memory is nearly constant.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

CLICK, CART, BUY, FAVOURITE = range(4)
REPEAT_RATE = 0.0612
SALE_DAY = 183  # from 12 May
_DATES = np.array([int(f"{day:%m%d}") for day in (np.datetime64("2000-05-12") + np.arange(SALE_DAY + 2)).tolist()])
_SEGMENT_COUNT = 24
_CHUNK_USERS = 1 << 13
_NESTED_FIELDS = ["item_id", "cat_id", "brand_id", "time_stamp", "action_type"]


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))


class _ShoppingSimulator:
    """The catalogue. A small log has fewer events per user than the real one, to leave enough pairs for training."""

    def __init__(self, row_count: int, seed: int) -> None:
        rng = np.random.default_rng([seed, 0])
        user_count = max(round(row_count / 129.43), min(row_count // 20, 40_000), 2)
        activity = rng.lognormal(0, 1.05, user_count)
        self.seed = seed
        self.user_ids = 1 + rng.permutation(user_count)
        self.event_counts = 1 + rng.multinomial(max(row_count - user_count, 0), activity / activity.sum())
        merchant_count = min(4_995, _SEGMENT_COUNT * 2 + user_count // 85)
        self.merchant_count = merchant_count
        self.items_per_merchant = min(240, 8 + row_count // (40 * merchant_count))
        self.merchant_ids = 1 + rng.permutation(merchant_count)
        item_merchant = np.arange(merchant_count).repeat(self.items_per_merchant)
        category_count = max(merchant_count // 3, _SEGMENT_COUNT)
        merchant_category = (
            item_merchant * 7 + 3 * (5 * rng.random(len(item_merchant)) ** 3).astype(int)
        ) % category_count
        self.category = np.where(
            rng.random(len(item_merchant)) < 0.95,
            merchant_category,
            rng.integers(0, category_count, len(item_merchant)),
        )
        brand_count = round(merchant_count * 1.69)
        self.brand = 1 + (item_merchant * 5 // 3 + (4 * rng.random(len(item_merchant)) ** 4).astype(int)) % brand_count
        self.brand[rng.random(len(item_merchant)) < 0.002] = 0  # written as an empty cell
        self.item_ids = 1 + rng.permutation(len(item_merchant))
        # Loyalty affects both the log and the labels; the merchant effect only the labels.
        self.loyalty = (
            rng.normal(0, 0.35, merchant_count)[item_merchant] + rng.normal(0, 0.35, category_count)[self.category]
        )
        self.loyalty += rng.normal(0, 0.2, brand_count + 1)[self.brand]
        self.merchant_effect = rng.normal(0, 0.3, merchant_count)

    def iter_chunks(self) -> Iterator[tuple[pa.Table, pa.Table, pa.Table]]:
        """Yield the profiles, pairs and events of each chunk of users, ordered by user and then by merchant."""
        for first in range(0, len(self.event_counts), _CHUNK_USERS):
            rng = np.random.default_rng([self.seed, 1, first])
            user_slice = slice(first, first + _CHUNK_USERS)
            yield self._sample_users(rng, self.user_ids[user_slice], self.event_counts[user_slice])

    def _sample_merchants(self, rng: np.random.Generator, segment: np.ndarray) -> np.ndarray:
        """A merchant's segment is its index modulo `_SEGMENT_COUNT`, and low indices are more popular."""
        merchant = (self.merchant_count * rng.random(len(segment)) ** 2.2).astype(int)
        segment_merchant = merchant - merchant % _SEGMENT_COUNT + segment
        return np.where(
            (rng.random(len(segment)) < 0.45) & (segment_merchant < self.merchant_count), segment_merchant, merchant
        )

    def _sample_users(
        self, rng: np.random.Generator, user_ids: np.ndarray, event_counts: np.ndarray
    ) -> tuple[pa.Table, pa.Table, pa.Table]:
        user_count = len(user_ids)
        segment = rng.integers(0, _SEGMENT_COUNT, user_count)
        user_loyalty = rng.normal(0, 0.45, user_count)
        is_sale_only = rng.random(user_count) < 0.06
        age = rng.choice(9, user_count, p=[0.224, 0.001, 0.125, 0.263, 0.188, 0.096, 0.083, 0.017, 0.003])
        gender = rng.choice(3, user_count, p=[0.673, 0.287, 0.04])
        new_merchant_counts = np.minimum(1 + rng.poisson(0.24, user_count), event_counts)
        session_counts = np.maximum(new_merchant_counts, np.ceil(event_counts / 3.3).astype(int))
        session_user = np.arange(user_count).repeat(session_counts)
        first_session = np.cumsum(session_counts) - session_counts
        session_merchant = self._sample_merchants(rng, segment[session_user])
        on_sale = is_sale_only[session_user] | (rng.random(len(session_merchant)) < 0.175)
        session_day = np.where(on_sale, SALE_DAY, (SALE_DAY * rng.random(len(session_merchant)) ** 0.75).astype(int))

        user = np.arange(user_count).repeat(event_counts)
        event_position = np.arange(len(user)) - (np.cumsum(event_counts) - event_counts)[user]
        row_count = len(user)
        is_first_purchase = event_position < new_merchant_counts[user]
        session = first_session[user] + np.where(
            is_first_purchase, event_position, (session_counts[user] * rng.random(row_count) ** 1.25).astype(int)
        )
        merchant = session_merchant[session]
        item_quantile = np.where(
            rng.random(row_count) < 0.4, rng.random(len(session_merchant))[session], rng.random(row_count)
        )
        item = merchant * self.items_per_merchant + (self.items_per_merchant * item_quantile**2.5).astype(int)
        affinity = self.loyalty[item] + user_loyalty[user]
        is_return = (rng.random(row_count) < _compute_sigmoid(1.5 * affinity - 1.3)) & ~is_sale_only[user]
        day = np.where(is_return, rng.integers(0, SALE_DAY, row_count), session_day[session])
        action_quantile = rng.random(row_count)
        action = np.array([FAVOURITE, CART, CLICK])[np.searchsorted([0.055, 0.0562], action_quantile)]
        action[action_quantile > np.where(day == SALE_DAY, 0.925, 0.953)] = BUY

        keys, pair = np.unique(user * self.merchant_count + merchant, return_inverse=True)
        is_labelled = np.zeros(len(keys), bool)
        is_labelled[pair[is_first_purchase]] = True
        is_near_sale = (
            is_labelled[pair] & ~is_return
        )  # a new buyer browses shortly before the sale, and buys only on its day
        day[is_near_sale] = (
            SALE_DAY - (rng.geometric(0.65, is_near_sale.sum()) - 1).clip(0, 30) * ~is_sale_only[user[is_near_sale]]
        )
        action[is_first_purchase] = BUY
        day[is_labelled[pair] & (action == BUY)] = SALE_DAY

        def sum_by_pair(values: np.ndarray) -> np.ndarray:
            return np.bincount(pair, values, len(keys))[is_labelled]

        buyer, seller = np.divmod(keys[is_labelled], self.merchant_count)
        recent_share = np.bincount(user, (day < SALE_DAY) & (day >= SALE_DAY - 7), user_count) / (event_counts + 10)
        logit = (
            sum_by_pair(affinity * is_first_purchase) / sum_by_pair(is_first_purchase)
            + self.merchant_effect[seller]
            + 0.3 * (seller % _SEGMENT_COUNT == segment[buyer])
        )
        logit += (
            0.5 * np.log(sum_by_pair(action == BUY))
            + 0.2 * np.log1p(sum_by_pair(day < SALE_DAY))
            + 2 * recent_share[buyer]
        )
        logit += 0.05 * np.minimum(age[buyer], 6) - 0.15 * (gender[buyer] == 1) - 0.3 * is_sale_only[buyer]
        for _ in range(8):
            logit += np.log(REPEAT_RATE / _compute_sigmoid(logit).mean())

        day[(day == SALE_DAY) & (action == CLICK) & (rng.random(row_count) < 1e-4)] += 1  # logged after midnight
        brand = self.brand[item] + (rng.random(row_count) < 0.001) * (self.brand[item] > 0)  # an inconsistent brand id
        events = {"user_id": user_ids[user], "item_id": self.item_ids[item], "cat_id": 1 + self.category[item]}
        events |= {"seller_id": self.merchant_ids[merchant], "brand_id": pa.array(brand, mask=brand == 0)}
        events |= {"time_stamp": _DATES[day], "action_type": action}
        profiles = {"user_id": user_ids, "age_range": pa.array(age, mask=rng.random(user_count) < 0.005)}
        profiles |= {"gender": pa.array(gender, mask=rng.random(user_count) < 0.015)}
        label = np.full(len(keys), -1)
        pair_user = keys // self.merchant_count
        label[is_labelled] = rng.random(len(logit)) < _compute_sigmoid(logit)
        pairs = (
            pa.table(profiles)
            .take(pair_user)
            .append_column("merchant_id", [self.merchant_ids[keys % self.merchant_count]])
        )
        pairs = pairs.append_column("label", [label]).append_column("events", [np.bincount(pair)])
        pairs = pairs.append_column("test", [pair_user % 2 == 1])
        return pa.table(profiles), pairs, pa.table(events).take(pair.argsort(kind="stable"))


def _build_flat_tables(profiles: pa.Table, pairs: pa.Table, events: pa.Table) -> dict[str, pa.Table]:
    labelled_pairs = pairs.filter(pc.field("label") >= 0)
    test = labelled_pairs.filter(pc.field("test")).select(["user_id", "merchant_id"])
    return {
        "train_format1": labelled_pairs.filter(~pc.field("test")).select(["user_id", "merchant_id", "label"]),
        "test_format1": test.append_column("prob", pa.nulls(len(test), pa.int8())),
        "user_info_format1": profiles,
        "user_log_format1": events,
    }


def _build_nested_tables(pairs: pa.Table, events: pa.Table) -> dict[str, pa.Table]:
    fields = (events[name].cast(pa.string()).fill_null("") for name in _NESTED_FIELDS)
    texts = pc.binary_join_element_wise(*fields, ":").combine_chunks()
    logs = pc.binary_join(pa.ListArray.from_arrays(np.r_[0, np.cumsum(pairs["events"])], texts), "#")
    label = pc.if_else(pc.and_(pairs["test"], pc.greater_equal(pairs["label"], 0)), None, pairs["label"])
    lines = pairs.select(range(4)).append_column("label", label).append_column("activity_log", logs)
    return {"train_format2": lines.filter(pc.invert(pairs["test"])), "test_format2": lines.filter(pairs["test"])}


def generate_dataset(directory: Path, row_count: int, seed: int = 0, nested: bool = False) -> None:
    """Write a log of `row_count` events in the contest's format 1, or format 2 if `nested`, to `directory`.

    The test labels go to `answers.csv`. The same `seed` gives the same bytes.
    """
    directory.mkdir(parents=True, exist_ok=True)
    csv_options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none", batch_size=1 << 15)
    with ExitStack() as stack:
        files = {}
        for profiles, pairs, events in _ShoppingSimulator(row_count, seed).iter_chunks():
            answers = pairs.filter(pc.field("test") & (pc.field("label") >= 0))
            tables = _build_nested_tables(pairs, events) if nested else _build_flat_tables(profiles, pairs, events)
            for name, table in (tables | {"answers": answers.select(["user_id", "merchant_id", "label"])}).items():
                if name not in files:
                    files[name] = stack.enter_context((directory / f"{name}.csv").open("wb"))
                    files[name].write(",".join(table.column_names).encode() + b"\n")
                pyarrow.csv.write_csv(table, files[name], csv_options)
