"""The command line and its commands, and `verify`."""
