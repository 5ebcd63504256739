"""The C++ side of an op, which reads its arguments and checks their index values."""

from functools import cache

from .. import _host
from .._ops.contract import Contract


@cache
def reader(contract: Contract) -> _host.Op:
    return _host.Op(contract.name, contract.names, contract.defaults)
