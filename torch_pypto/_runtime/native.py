"""The C++ reader of an op's arguments, which also checks their index values."""

from functools import cache

from .. import _host
from .._ops.contract import Contract


@cache
def reader(contract: Contract) -> _host.Op:
    return _host.Op(contract.names, contract.defaults)
