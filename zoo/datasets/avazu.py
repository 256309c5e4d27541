"""Ad impressions in the Avazu contest's format, with its cardinalities at its size.

In a session, a user sees a few ads at one publisher: a site or an app. Publishers, ads and phones come from catalogues
of the real size with power-law popularity; the number of users grows with the rows. A user's attributes are hashes of
the user's index, so memory is constant.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

COLUMNS = (
    "hour,C1,banner_pos,site_id,site_domain,site_category,app_id,app_domain,app_category,"
    "device_id,device_ip,device_model,device_type,device_conn_type,C14,C15,C16,C17,C18,C19,C20,C21"
)
CLICK_RATE = 0.17
SITE_COUNT = 4_736
APP_COUNT = 8_551
PHONE_COUNT = 8_251
CREATIVE_COUNT = 2_860
CAMPAIGN_COUNT = 470
DAY_COUNT = 11
_NO_SITE = "85f751fd,c4e18dd6,50e219e0"
_NO_APP = "ecad2386,7801e8d9,07d7df22"
_NO_ID = "a99f214a"
_SIZES = ["320,50", "300,250", "216,36", "300,50", "728,90", "320,480", "480,320", "1024,768", "768,1024", "120,20"]
_DEVICES = [("1005", "1"), ("1002", "0"), ("1010", "4"), ("1012", "1"), ("1010", "5"), ("1007", "1"), ("1001", "1")]
_DEVICES += [("1008", "2")]  # (C1, device_type)
_FACTOR_COUNT = 3
_CHUNK_ROWS = 1 << 16


def _hash_integers(numbers: np.ndarray, salt: int) -> np.ndarray:
    """Return pseudo-random uint64 values for `numbers` and `salt`. Distinct numbers give distinct results."""
    state = (numbers.astype(np.uint64) + np.uint64(salt * 0xD1342543DE82EF95 % 2**64)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return state ^ state >> np.uint64(32)


def _sample_power_law(uniform: np.ndarray, size: int, offset: float, exponent: float) -> np.ndarray:
    """Map `uniform` to ranks below `size`, with probability proportional to (rank + offset) ** -(1 + exponent)."""
    tail_mass = (1 + size / offset) ** -exponent
    return np.minimum(offset * ((1 - uniform * (1 - tail_mass)) ** (-1 / exponent) - 1), size - 1).astype(np.int64)


def _format_hex_ids(numbers: np.ndarray, salt: int) -> pa.Array:
    digits = _hash_integers(numbers, salt).astype(np.uint32).tobytes().hex().encode()
    return pa.array(np.frombuffer(digits, "S8"), pa.binary(8)).cast(pa.binary()).cast(pa.string())


def _join_cells(*cells: pa.Array | np.ndarray | str) -> pa.Array:
    texts = (pa.array(cell).cast(pa.string()) if isinstance(cell, np.ndarray) else cell for cell in cells)
    return pc.binary_join_element_wise(*texts, ",")


class _ClickSimulator:
    """The catalogues, and each entry's effect on the log odds of a click."""

    def __init__(self, row_count: int, seed: int) -> None:
        self.salt = 1000 * seed
        self.user_count = row_count // 5 + 50
        rng = np.random.default_rng([seed, 0])
        normal = rng.normal
        publisher_count = SITE_COUNT + APP_COUNT

        def sample_popular(count: int, size: int, offset: float, exponent: float) -> np.ndarray:
            return _sample_power_law(rng.random(count), size, offset, exponent)

        self.category = np.r_[sample_popular(SITE_COUNT, 25, 2, 1), 25 + sample_popular(APP_COUNT, 35, 2, 1)]
        self.domain = np.r_[rng.permutation(SITE_COUNT), SITE_COUNT + sample_popular(APP_COUNT, 580, 2, 0.3)]
        self.banner = sample_popular(publisher_count, 7, 2, 3.5)
        self.publisher_effect = normal(0, 0.45, publisher_count) + normal(0, 0.25, 60)[self.category]
        self.publisher_effect += normal(0, 0.2, publisher_count)[self.domain] - 0.3 * (
            np.arange(publisher_count) >= SITE_COUNT
        )
        self.publisher_drift = normal(0, 0.06, (publisher_count, DAY_COUNT)).cumsum(axis=1) + normal(0, 0.04, DAY_COUNT)
        self.publisher_factors = (
            normal(0, 0.35, (publisher_count, _FACTOR_COUNT)) + normal(0, 0.35, (60, _FACTOR_COUNT))[self.category]
        )
        self.fatigue_rate = rng.uniform(0.1, 0.6, publisher_count)

        self.device = sample_popular(PHONE_COUNT, len(_DEVICES), 1, 3.5)
        self.phone_effect = normal(0, 0.18, PHONE_COUNT)
        self.phone_factors = normal(0, 0.2, (PHONE_COUNT, _FACTOR_COUNT))

        self.campaign = np.sort(rng.integers(CAMPAIGN_COUNT, size=CREATIVE_COUNT))
        self.ad_size = sample_popular(CREATIVE_COUNT, len(_SIZES), 1, 3)
        self.ad_effect = (
            normal(0, 0.3, CAMPAIGN_COUNT)[self.campaign] + normal(0, 0.1, CREATIVE_COUNT) + 0.6 * (self.ad_size == 1)
        )
        self.ad_factors = normal(0, 0.4, (CAMPAIGN_COUNT, _FACTOR_COUNT))[self.campaign]
        self.launch_day = rng.integers(-8, DAY_COUNT, CAMPAIGN_COUNT)[self.campaign]
        end_day = self.launch_day + rng.integers(4, 20, CAMPAIGN_COUNT)[self.campaign]
        budget_order = rng.permutation(CREATIVE_COUNT)
        active_ads = [
            budget_order[((self.launch_day <= day) & (day < np.maximum(end_day, 1)))[budget_order]]
            for day in range(DAY_COUNT)
        ]
        self.active_ads = np.array(
            [np.resize(ads, CREATIVE_COUNT) for ads in active_ads]
        )  # each day's ads, largest first

        second_domain = self.domain + publisher_count * (np.arange(publisher_count) < SITE_COUNT) * (
            rng.random(publisher_count) < 0.72
        )
        texts = []
        for domain in (self.domain, second_domain):  # most sites also show ads under a second domain
            publisher_ids = _join_cells(
                _format_hex_ids(np.arange(publisher_count), 1),
                _format_hex_ids(domain, 2),
                _format_hex_ids(self.category, 3),
            )
            texts += [
                _join_cells(publisher_ids[:SITE_COUNT], _NO_APP),
                _join_cells(_NO_SITE, publisher_ids[SITE_COUNT:]),
            ]
        self.publisher_text = pa.concat_arrays(texts)
        c18, c19, c21 = (sample_popular(CAMPAIGN_COUNT, size, size / 8, 0.4)[self.campaign] for size in (4, 70, 62))
        sizes = pa.array(_SIZES).take(self.ad_size)
        self.ad_text = _join_cells(
            375 + 8 * np.arange(CREATIVE_COUNT), sizes, 112 + 5 * self.campaign, c18, 35 + 4 * c19
        )
        self.c21_text = pa.array([f"{23 + 3 * value}\n" for value in c21])

    def _hash_to_uniform(self, numbers: np.ndarray, stream: int) -> np.ndarray:
        """Return values uniform on [0, 1) that depend only on `numbers`, `stream` and the seed."""
        return (_hash_integers(numbers, self.salt + stream) >> np.uint64(11)).view(np.int64) * 2.0**-53

    def _hash_to_effect(self, numbers: np.ndarray, stream: int, deviation: float) -> np.ndarray:
        """Return approximately normal hashes of `numbers` and `stream`, with mean 0 and the standard `deviation`."""
        pieces = _hash_integers(numbers, self.salt + stream).view(np.uint16).reshape(-1, 4).astype(np.float32)
        return (pieces[:, 0] + pieces[:, 1] + pieces[:, 2] - 3 * 2**15) * (deviation / 2**15)

    def sample_impressions(self, hours: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, pa.Array]:
        """Return a row for each of the sorted `hours`: its logit less the intercept, and its text from `hour` on."""
        row_count = len(hours)
        starts_session = np.r_[True, hours[1:] != hours[:-1]] | (rng.random(row_count) < 0.5)
        session = np.cumsum(starts_session) - 1
        first_rows = np.flatnonzero(starts_session)
        session_count = len(first_rows)
        session_position = np.arange(row_count) - first_rows[session]

        # Users with a device id use apps and seldom return. Among the others, frequent users click less.
        has_id = rng.random(session_count) < 0.175
        activity = rng.random(session_count)
        user = (self.user_count * np.where(has_id, 1 + 0.83 * activity, 0.87 * activity**2.5)).astype(np.int64)
        in_app = has_id | (self._hash_to_uniform(user, 0) < 0.22)
        preference = np.where(
            rng.random(session_count) < 0.75, self._hash_to_uniform(user, 1), rng.random(session_count)
        )
        publisher = np.where(
            in_app,
            SITE_COUNT + _sample_power_law(preference, APP_COUNT, 6, 0.8),
            _sample_power_law(preference, SITE_COUNT, 3, 0.75),
        )
        phone = _sample_power_law(self._hash_to_uniform(user, 2), PHONE_COUNT, 25, 0.8)
        is_cellular = rng.random(session_count) < np.where(self._hash_to_uniform(user, 3) < 0.2, 0.6, 0.03)
        connection = is_cellular * (1 + _sample_power_law(self._hash_to_uniform(user, 4), 3, 3, 2))
        gateway = -1 - _sample_power_law(rng.random(session_count), self.user_count // 20, 8, 0.2)
        address = np.where(is_cellular, gateway, np.where(has_id & (user % 2 == 0), user - self.user_count, user))
        banner = np.where(rng.random(session_count) < 0.9, self.banner[publisher], self.banner[publisher] ^ 1).clip(
            max=6
        )

        logits = (
            self.publisher_effect[publisher]
            + self.publisher_drift[publisher, hours[first_rows] // 24]
            + self.phone_effect[phone]
        )
        logits += 0.06 * np.sin(hours[first_rows] * (np.pi / 12)) - 0.25 * is_cellular + 0.08 * banner
        logits += self._hash_to_effect(user, 5, 0.5) + np.where(has_id, 0, 0.6 * (activity - 0.5))
        for stream, (attribute, deviation) in enumerate([(user, 0.3), (banner, 0.2), (connection, 0.2), (phone, 0.15)]):
            logits += self._hash_to_effect(attribute * (SITE_COUNT + APP_COUNT) + publisher, 6 + stream, deviation)
        factors = self.publisher_factors[publisher] + self.phone_factors[phone]
        factors += np.column_stack([self._hash_to_effect(user, 10 + axis, 0.3) for axis in range(_FACTOR_COUNT)])

        # Most of a publisher's impressions go to a few ads, and a session often repeats one ad.
        day = hours // 24
        row_publisher = publisher[session]
        choice = np.where(rng.random(row_count) < 0.5, rng.random(session_count)[session], rng.random(row_count))
        rank = _sample_power_law(choice, CREATIVE_COUNT, 8, 0.7)
        ad = self.active_ads[
            day, np.where(rank % 3 == 0, rank, (rank + 37 * self.domain[row_publisher]) % CREATIVE_COUNT)
        ]
        pairing = self.campaign[ad] * (SITE_COUNT + APP_COUNT) + row_publisher
        c20 = 100_000 + _sample_power_law(self._hash_to_uniform(pairing, 20), 171, 10, 0.8)
        logits = logits[session] + self.ad_effect[ad] + (factors[session] * self.ad_factors[ad]).sum(axis=1)
        logits += self._hash_to_effect(pairing, 21, 0.25) - 0.015 * (day - self.launch_day[ad])
        logits -= self.fatigue_rate[row_publisher] * np.log1p(session_position)  # fatigue

        c1, device_type = (pa.array(texts).take(self.device[phone]) for texts in zip(*_DEVICES, strict=True))
        visit_text = _join_cells(
            14102100 + hours[first_rows] // 24 * 100 + hours[first_rows] % 24,
            c1,
            banner + (banner == 6),
            self.publisher_text.take(publisher + (SITE_COUNT + APP_COUNT) * (rng.random(session_count) < 0.2)),
            pc.if_else(has_id, _format_hex_ids(user, self.salt + 4), _NO_ID),
            _format_hex_ids(address, self.salt + 5),
            _format_hex_ids(phone, 6),
            device_type,
            np.array([0, 2, 3, 5])[connection],
        )
        c20 = np.where(self._hash_to_uniform(pairing, 22) < 0.46, -1, c20)
        text = _join_cells(visit_text.take(session), self.ad_text.take(ad), c20, self.c21_text.take(ad))
        order = np.argsort(hours + rng.random(row_count))  # the order within an hour is random
        return logits[order], text.take(order)

    def fit_intercept(self, rng: np.random.Generator) -> float:
        """Return the intercept that gives the contest's click rate, by Newton's method on a sample from `rng`."""
        logits = self.sample_impressions(np.arange(30_000) // 125, rng)[0]
        intercept = -1.5
        for _ in range(8):
            probabilities = 1 / (1 + np.exp(-logits - intercept))
            intercept -= (probabilities.mean() - CLICK_RATE) / (probabilities * (1 - probabilities)).mean()
        return intercept


def _iter_hours(row_count: int, days: range) -> Iterator[np.ndarray]:
    """Yield each row's hour, counted from the first day's start, in chunks. Traffic peaks in the late morning."""
    hours = np.arange(24 * days.start, 24 * days.stop)
    traffic = np.cumsum(1 - 0.42 * np.cos((hours + 0.5) * (np.pi / 12)))
    for start in range(0, row_count, _CHUNK_ROWS):
        yield hours[
            traffic.searchsorted(
                (np.arange(start, min(start + _CHUNK_ROWS, row_count)) + 0.5) * (traffic[-1] / row_count)
            )
        ]


def _get_text_buffer(lines: pa.Array) -> pa.Buffer:
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]


def generate_dataset(directory: Path, row_count: int, seed: int = 0) -> None:
    """Write `train.csv` (`row_count` rows, days 21 to 30), `test.csv` (day 31) and its labels, `answers.csv`.

    The files go to `directory`. The same `seed` gives the same bytes.
    """
    simulator = _ClickSimulator(row_count, seed)
    rng = np.random.default_rng([seed, 1])
    intercept = simulator.fit_intercept(rng)
    generated_count = 0

    def iter_chunks(count: int, days: range) -> Iterator[tuple[pa.Array, np.ndarray, pa.Array]]:
        nonlocal generated_count
        for hours in _iter_hours(count, days):
            logits, text = simulator.sample_impressions(hours, rng)
            ids = _hash_integers(generated_count + np.arange(len(hours)), simulator.salt + 7)
            generated_count = generated_count + len(hours)
            yield _join_cells(ids), (rng.logistic(size=len(logits)) < logits + intercept).astype(np.int8), text

    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "train.csv").open("wb") as train:
        train.write(f"id,click,{COLUMNS}\n".encode())
        for ids, click, text in iter_chunks(row_count, range(DAY_COUNT - 1)):
            train.write(_get_text_buffer(_join_cells(ids, click, text)))
    with (directory / "test.csv").open("wb") as test, (directory / "answers.csv").open("wb") as answers:
        test.write(f"id,{COLUMNS}\n".encode())
        answers.write(b"id,click\n")
        for ids, click, text in iter_chunks(max(row_count // 9, 1), range(DAY_COUNT - 1, DAY_COUNT)):
            test.write(_get_text_buffer(_join_cells(ids, text)))
            answers.write(_get_text_buffer(_join_cells(ids, pa.array(["0\n", "1\n"]).take(click))))
