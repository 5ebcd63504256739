"""Keeps a product's loads within their tensors.

PyPTO 0.2.0's tile op loads an operand into L1 as a whole tile, whatever its valid shape. So it
reads past the end of a cache, a small weight or a few rows of input, where a card may have no
memory. 0.2.1 passes the valid shape, and each kernel is built with that one change to the header.
"""

import shutil
from pathlib import Path

import pypto

_HEADERS = Path(pypto.__file__).parent / "lib/include/tileop"
_WHOLE, _VALID = b"shapeDim2(staticL1H, staticL1W)", b"shapeDim2(dstShape0, dstShape1)"


def bound_loads() -> None:
    """Call it while a kernel is recorded. The emitted source looks for headers beside it first."""
    if _WHOLE not in (text := (_HEADERS / "cube/cube_pto.h").read_bytes()):
        return
    folder = Path(pypto.pypto_impl.LogTopFolder(), "kernel_aicore")
    (folder / "cube").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(_HEADERS / "TileOpImpl.h", folder / "TileOpImpl.h")
    (folder / "cube/cube_pto.h").write_bytes(text.replace(_WHOLE, _VALID))
