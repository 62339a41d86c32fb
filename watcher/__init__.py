"""Watch Hugging Face training runs through the files that they already write."""

import logging

__version__ = "0.2.0"

logging.getLogger(__name__).addHandler(logging.NullHandler())
