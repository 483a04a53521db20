"""The demo, and the local broker that it runs on."""
