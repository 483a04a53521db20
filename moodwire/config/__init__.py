"""The settings classes that several commands share."""
