"""Access to the files of a run. `base.py` has the protocol, and each backend has a module."""
