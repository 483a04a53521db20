"""Loading, representation and splitting of training data."""
