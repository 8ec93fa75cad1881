"""The speculation benchmark's requests. They are model-written, and no setting for one stream was tuned on them."""

CHATS = (
    "Why is the sky blue during the day but red at sunset?",
    "Give me some advice for my first job interview.",
    "Write a short email to my landlord saying that the heating has been broken since Monday.",
    "What were the main causes of the French Revolution?",
    "I have eggs, rice and half an onion. What can I cook tonight?",
    "Explain the difference between a list and a tuple in Python.",
    "Tell me a short story about a lighthouse keeper who finds a message in a bottle.",
    "What should I think about before I adopt a dog?",
)

_MODULE = '''\
import csv
from collections import defaultdict
from datetime import date


def read_loans(path):
    """Read the library's loans from a CSV file."""
    with open(path, newline="") as file:
        data = list(csv.DictReader(file))
    for row in data:
        row["due"] = date.fromisoformat(row["due"])
        row["renewals"] = int(row["renewals"] or 0)
    return data


def overdue(data, today):
    """Return the loans that are late, the oldest first."""
    late = [row for row in data if not row["returned"] and row["due"] < today]
    return sorted(late, key=lambda row: row["due"])


def fines(data, today, per_day=0.25, cap=10.0):
    """Add up what each member owes. No single book costs more than the cap."""
    owed = defaultdict(float)
    for row in overdue(data, today):
        days = (today - row["due"]).days
        owed[row["member"]] += min(cap, days * per_day)
    return dict(owed)


def main():
    data = read_loans("loans.csv")
    for member, amount in sorted(fines(data, date.today()).items()):
        print(f"{member:<20} {amount:6.2f}")
'''

_NOTICE = """\
# Community garden: spring opening

The garden opens for the season on Saturday at nine. Please bring gloves, and a trowel if you have one. We will begin by
clearing the winter leaves from the paths, and then turn the compost heaps behind the shed.

## Plots

Each household has one plot of four by three metres. Plots that are still untouched by the end of April go to the next
family on the waiting list. If you cannot come on Saturday, tell the committee, and someone will mark out your plot.

## Water and tools

The taps are turned on once the last frost has passed. Hoses must be coiled after use, because people have tripped over
them in the dark. The shared tools hang in the shed, whose key is kept at the bakery across the road until six.

## Lunch

There will be soup and bread at noon on Saturday for everyone who helps. Children are welcome, but must stay away from
the pond, which has no fence yet.
"""

_CONFIG = """\
services:
  web:
    build: ./web
    ports:
      - "8080:8080"
    environment:
      DATABASE_URL: postgres://shop@db:5432/shop
      CACHE_URL: redis://cache:6379/0
      LOG_LEVEL: debug
    depends_on:
      - db
      - cache
    restart: unless-stopped
  worker:
    build: ./worker
    command: python -m shop.jobs --queue orders --concurrency 4
    environment:
      DATABASE_URL: postgres://shop@db:5432/shop
      LOG_LEVEL: debug
    restart: unless-stopped
  db:
    image: postgres:16
    volumes:
      - db-data:/var/lib/postgresql/data
    healthcheck:
      test: pg_isready -U shop
      interval: 10s
      retries: 5
  cache:
    image: redis:7
    command: redis-server --maxmemory 256mb
volumes:
  db-data:
"""

EDITS = tuple(
    f"Here is a file.\n\n```\n{text}```\n\n{instruction} Change nothing else, and reply with the whole file."
    for text, instruction in (
        (_MODULE, "Rename the variable `data` to `loans` everywhere."),
        (_NOTICE, "The opening has moved from Saturday to Sunday, so update the file."),
        (_CONFIG, "Set LOG_LEVEL to info in both services, and use postgres:17."),
    )
)
