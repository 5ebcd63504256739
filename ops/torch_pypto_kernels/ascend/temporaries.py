"""What a kernel keeps of every token between its loops. Importable without PyPTO.

They are arguments, after the spec's own. PyPTO 0.2.0 makes every slot of its workspace as large as
the largest static temporary, so one with a dynamic axis would overrun its slot, and a static one
would be reserved hundreds of times.
"""

from typing import NamedTuple


class Temporary(NamedTuple):
    name: str
    of_a_token: tuple[int, ...]  # the shape. Tokens follow one another along `axis`
    dtype: str = ""  # the model's, until `KernelSpec.temporaries` fills it in
    axis: int | None = 0  # None where there is one for all the tokens

    def shape(self, tokens: int) -> list[int]:
        return [n * tokens if axis == self.axis else n for axis, n in enumerate(self.of_a_token)]
