"""The entry point for `python -m moodwire_cli`."""

from moodwire_cli.main import main

main()
