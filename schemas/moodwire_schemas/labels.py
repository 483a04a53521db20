"""Sentiment labels. Arrays store a label as its index in LABELS."""

from typing import Literal, get_args

Label = Literal["negative", "neutral", "positive", "unknown"]
LABELS: tuple[Label, ...] = get_args(Label)
NEGATIVE, NEUTRAL, POSITIVE, UNKNOWN = range(len(LABELS))
CLASS_COUNT = len(LABELS) - 1  # The labels that have a probability: all except "unknown".

DECIMALS = 4  # Decimal digits of an event's score and confidence.
