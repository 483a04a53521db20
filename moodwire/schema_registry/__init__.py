"""Decodes records that use a Schema Registry to JSON, which `moodwire.parsing` then parses.

Import this package only if --schema-registry-url is set, because it needs the `registry` extra.
"""
