"""The compiled fast path for messages that match the predicted schema.

Any other message is declined, and `MessageParser` parses it instead.
"""
