"""The registry of roots, and the threads and processes that scan and read them."""
