"""Track each run, from its files to an immutable `RunSnapshot`."""
