"""The tokenizers of the baseline recipes, `freq` and `counts`."""
