"""`moodwire alert`: detects a rise in a subject's complaints, and reports each incident once."""
