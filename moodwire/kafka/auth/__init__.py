"""TLS, SASL and OAuth configuration, and diagnosis of authentication failures."""
