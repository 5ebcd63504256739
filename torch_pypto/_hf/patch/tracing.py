"""What Dynamo has traced but not done.

It holds back a function's changes to Python objects until the graph has run. So a Watch, which
looks at the objects themselves, misses them. Nothing public lists them.
"""

import gc
from collections.abc import Iterator

from ..._host import Watch


def _watched(watch: Watch) -> Iterator[object]:
    for held in gc.get_referents(watch):
        yield from _watched(held) if isinstance(held, Watch) else [held]


def will_change(watch: Watch) -> bool:
    """Whether the code that has been traced so far changes anything that the watch holds."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    effects = InstructionTranslator.current_tx().output.side_effects
    changed = [x for x in effects.keepalive if x in effects and effects.is_modified(effects[x])]
    changed += [vars(x) for x in changed if hasattr(x, "__dict__")]
    return not set(map(id, changed)).isdisjoint(map(id, _watched(watch)))
