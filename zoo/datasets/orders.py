"""A seeded generator of a retailer's order lines and its product table.

Each customer orders as a Poisson process until an unobserved dropout, and less often as it approaches. The lifetime
depends on the customer's preferred category and on how slow their deliveries are. As in real exports, there are
returns with negative quantities, lines with no customer, repeated lines, and orders that are not yet delivered.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from zoo_featurestore.readers.times import SECONDS_PER_DAY

START_TIME = np.datetime64("2024-04-08", "s")
DAY_COUNT = 546  # so that the last day is 2025-10-05
LINES_PER_CUSTOMER = 20
MEAN_LINES_PER_ORDER = 2.5
CATEGORIES = ("bakery", "beauty", "coffee", "garden", "kitchen", "pets", "toys", "wine")
PRODUCTS_PER_CATEGORY = 50
GUEST_SHARE = 0.03  # of the orders
RETURN_SHARE = 0.02  # of the orders
REPEATED_SHARE = 0.01  # of the lines
_ORDERS_PER_CHUNK = 1 << 17
_CSV_OPTIONS = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")


@dataclass(frozen=True)
class _Customers:
    first_days: np.ndarray  # from the start of the log; negative for those who joined earlier
    lifetimes: np.ndarray  # in days
    order_rates: np.ndarray  # relative
    preferred_categories: np.ndarray
    delivery_days: np.ndarray  # the mean


def generate_dataset(output_directory: Path, row_count: int, seed: int) -> None:
    """Write `orders.csv`, with about `row_count` lines in time order, and `products.csv` to `output_directory`."""
    generator = np.random.default_rng(seed)
    prices = _write_products(output_directory / "products.csv", generator)
    customers = _draw_customers(max(1, row_count // LINES_PER_CUSTOMER), generator)
    buyers, seconds = _draw_orders(customers, row_count / MEAN_LINES_PER_ORDER, generator)
    chunks = (
        _build_lines(customers, buyers[start:][:_ORDERS_PER_CHUNK], seconds[start:], start, prices, generator)
        for start in range(0, len(buyers), _ORDERS_PER_CHUNK)
    )
    first_chunk = next(chunks)
    with pyarrow.csv.CSVWriter(
        output_directory / "orders.csv", first_chunk.schema, write_options=_CSV_OPTIONS
    ) as writer:
        writer.write(first_chunk)
        for chunk in chunks:
            writer.write(chunk)


def _write_products(path: Path, generator: np.random.Generator) -> np.ndarray:
    """Write the product table to `path`, and return each product's price."""
    product_count = len(CATEGORIES) * PRODUCTS_PER_CATEGORY
    products = {
        "product_id": _format_ids(np.arange(product_count), "P", 4),
        "category": np.repeat(CATEGORIES, PRODUCTS_PER_CATEGORY),
        "brand": _format_ids(generator.integers(30, size=product_count), "B", 2),
    }
    pyarrow.csv.write_csv(pa.table(products), path, _CSV_OPTIONS)
    return np.round(generator.lognormal(2.3, 0.7, product_count)) + 0.5


def _draw_customers(customer_count: int, generator: np.random.Generator) -> _Customers:
    preferred_categories = generator.integers(len(CATEGORIES), size=customer_count)
    delivery_days = 1 + generator.gamma(2, 1.2, customer_count)
    category_effects = np.linspace(-0.6, 0.6, len(CATEGORIES))
    mean_lifetimes = 500 * np.exp(category_effects[preferred_categories] - 0.25 * (delivery_days - 3.4))
    first_days = generator.uniform(-DAY_COUNT / 2, DAY_COUNT, customer_count)
    # By memorylessness, this draws the earlier customers from those who are still active when the log starts.
    lifetimes = generator.exponential(mean_lifetimes) - first_days.clip(max=0)
    order_rates = generator.gamma(1.5, 1, customer_count)
    return _Customers(first_days, lifetimes, order_rates, preferred_categories, delivery_days)


def _draw_orders(customers: _Customers, order_count: float, generator: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return the customer and the seconds from `START_TIME` of about `order_count` orders, in time order."""
    starts = customers.first_days.clip(0)
    dropout_days = customers.first_days + customers.lifetimes
    spans = dropout_days.clip(max=DAY_COUNT) - starts
    joiners = np.flatnonzero(customers.first_days >= 0)
    weights = customers.order_rates * spans
    candidate_counts = generator.poisson(1.12 * (order_count - len(joiners)) * weights / weights.sum())
    buyers = np.repeat(np.arange(len(weights), dtype=np.int32), candidate_counts)
    days = starts[buyers] + spans[buyers] * generator.random(len(buyers))
    is_kept = generator.random(len(buyers)) < 0.2 + (dropout_days[buyers] - days) / 150
    buyers = np.concatenate([joiners, buyers[is_kept]])
    seconds = (np.concatenate([starts[joiners], days[is_kept]]) * SECONDS_PER_DAY).astype(np.int64)
    order = seconds.argsort(kind="stable")
    return buyers[order], seconds[order]


def _build_lines(
    customers: _Customers,
    buyers: np.ndarray,
    seconds: np.ndarray,
    first_order_id: int,
    prices: np.ndarray,
    generator: np.random.Generator,
) -> pa.Table:
    """Return the lines of the orders of `buyers`, which are placed at the first of `seconds`."""
    order_count = len(buyers)
    seconds = seconds[:order_count]
    is_guest = generator.random(order_count) < GUEST_SHARE
    signs = np.where(generator.random(order_count) < RETURN_SHARE, -1, 1)
    delays = generator.gamma(4, customers.delivery_days[buyers] / 4) * SECONDS_PER_DAY
    delivery_seconds = seconds + delays.astype(np.int64)
    is_undelivered = (delivery_seconds >= DAY_COUNT * SECONDS_PER_DAY) | (signs < 0)

    orders = np.repeat(np.arange(order_count), generator.geometric(1 / MEAN_LINES_PER_ORDER, order_count))
    other_categories = generator.integers(len(CATEGORIES), size=len(orders))
    is_preferred = generator.random(len(orders)) < 0.6
    categories = np.where(is_preferred, customers.preferred_categories[buyers[orders]], other_categories)
    products = categories * PRODUCTS_PER_CATEGORY + generator.integers(PRODUCTS_PER_CATEGORY, size=len(orders))
    lines = {
        "order_id": 100_000 + first_order_id + orders,
        "customer": pc.if_else(is_guest, None, _format_ids(buyers + 1, "", 7)).take(orders),
        "ordered_at": START_TIME + seconds[orders],
        "product_id": _format_ids(np.arange(len(prices)), "P", 4).take(products),
        "quantity": signs[orders] * generator.geometric(0.65, len(orders)),
        "price": prices[products],
        "delivered_at": pa.array(START_TIME + delivery_seconds, mask=is_undelivered).take(orders),
    }
    copy_counts = np.where(generator.random(len(orders)) < REPEATED_SHARE, 2, 1)
    return pa.table(lines).take(np.repeat(np.arange(len(orders)), copy_counts))


def _format_ids(numbers: np.ndarray, prefix: str, width: int) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pc.utf8_lpad(pa.array(numbers).cast(pa.string()), width, "0"), "")
