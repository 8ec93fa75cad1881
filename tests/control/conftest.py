import inspect
import logging

import pytest

from tests.support import virtual_time


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run a coroutine test under the virtual clock, and fail it if the controller logs an error."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    errors = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: errors.append(handler.format(record))
    logging.getLogger("muntin").addHandler(handler)
    try:
        names = inspect.signature(pyfuncitem.obj).parameters
        virtual_time.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
    finally:
        logging.getLogger("muntin").removeHandler(handler)
    assert not errors, errors[0]
    return True
