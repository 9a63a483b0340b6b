"""Helpers for seeded property tests. The environment variable BINEXP_FUZZ multiplies the trials."""

import os
import random

from binexp.exceptions import InputError

TRIAL_COUNT = 100 * int(os.environ.get("BINEXP_FUZZ", "1"))
INSERTED_TOKENS = [
    "",
    *"\t\n\r \"'\\,;|:{}[]<>=!&*#%@-+./e019\x00é\u2028",
    "1e999",
    "nan",
    "<<",
    "and",
    "9" * 30,
]


def mutate_text(text, rng):
    """Apply 1 to 4 random insertions, deletions or replacements to `text`."""
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(text) + 1)
        token = rng.choice(INSERTED_TOKENS)
        deleted_length = rng.choice([0, 0, 1, 5])
        text = text[:start] + token + text[start + deleted_length :]
    return text


def assert_raises_only_input_errors(parse, valid_text):
    """Assert that `parse` accepts some mutations of `valid_text`, and rejects the rest cleanly."""
    assert parse(valid_text)
    rng = random.Random(0)
    rejected_count = 0
    for _ in range(TRIAL_COUNT):
        try:
            parse(mutate_text(valid_text, rng))
        except InputError:
            rejected_count += 1

    assert 0 < rejected_count < TRIAL_COUNT
