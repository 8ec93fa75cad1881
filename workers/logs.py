"""Sets up the `muntin` logger in processes that Ray starts."""

import logging


def configure() -> None:
    logger = logging.getLogger("muntin")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s muntin -- %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
