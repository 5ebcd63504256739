"""The calls on which every executor runs each op. A family's module here defines:

- `SAMPLES`: for each of its contracts, samples by name. A case is named `op-sample`.
- `DECLINED`: for an executor, patterns of the cases that it declines, with a part of its reason.
- `THOROUGH`, if any: for an executor, patterns of the cases too costly there for CI.
"""

from fnmatch import fnmatch

from tests.ops.cases.formats import CODINGS
from torch_pypto._ops.families import modules_in

_MODULES = modules_in(__name__).values()
_MODULE_OF = {contract: module for module in _MODULES for contract in module.SAMPLES}

SAMPLES = {contract: module.SAMPLES[contract] for contract, module in _MODULE_OF.items()}
CASES = {
    f"{contract.name}-{name}": (contract, sample)
    for contract, samples in SAMPLES.items()
    for name, sample in samples.items()
}


def reasons_to_decline(case, executor):
    reasons = _MODULE_OF[CASES[case][0]].DECLINED.get(executor, {})
    return [reason for pattern, reason in reasons.items() if fnmatch(case, pattern)]


def is_thorough(case, executor):
    """On `sim`, the ops take turns at the formats with groups."""
    contract, sample = CASES[case]
    if executor == "sim" and sample.coding:
        turn = [*SAMPLES].index(contract) % len(CODINGS)
        return sample.coding != [*CODINGS.values()][turn]
    patterns = getattr(_MODULE_OF[CASES[case][0]], "THOROUGH", {}).get(executor, ())
    return any(fnmatch(case, pattern) for pattern in patterns)
