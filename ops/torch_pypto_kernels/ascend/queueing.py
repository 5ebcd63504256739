"""How much work PyPTO's control flow queues at once, and the memory that it reserves for that."""

import pypto

from .spec import KernelSpec

_MOST_TURNS = 128  # of loops, in one batch of tasks
# With more at once, all would be begun before the first had ended, and the sum would start late.
_MOST_EXPERTS = 12


def runtime_options(spec: KernelSpec) -> dict[str, int]:
    """The workspace holds so many times the largest loop body's tensors, and its results.

    When either is used up, later turns wait. So there is room for a whole batch of results, except
    in a kernel that keeps projections, where each would be as large as those.
    """
    results = (
        4 if spec.rows >= 64 else 16 if spec.keeps_projections or spec.rows == 1 else _MOST_TURNS
    )
    at_once = _MOST_EXPERTS if spec.adds_experts_in_turn else 32
    attends = any(parameter.name == "lengths" for parameter in spec.parameters)
    return {
        # With 1 the task that became ready last goes first, while its inputs are in L2. PyPTO's own
        # models choose that for MLPs and experts.
        "device_sched_mode": 0 if attends else 1,
        "stitch_function_num_initial": _MOST_TURNS,
        "stitch_function_inner_memory": min(max(512 // spec.rows, 4), at_once),
        "stitch_function_outcast_memory": results,
    }


def reserve_a_full_batch(unread: pypto.Tensor) -> None:
    """Comes first in a kernel that has a barrier for each chunk of tokens.

    The control flow runs ahead of the cores, and in PyPTO 0.2.0 a page of its memory keeps its
    first use. Many short batches take all the pages, and a later long one then waits for ever.
    """
    for turn in pypto.loop(_MOST_TURNS, name="full_batch", idx_name="full_batch"):
        pypto.set_vec_tile_shapes(1, 8)
        pypto.assemble(pypto.full([1, 8], 0.0, pypto.DT_FP32), [turn, 0], unread)
