"""Resolves events to distinct live posts, and summarizes or exports them."""
