"""Builds the host kernels. Everything else is in pyproject.toml."""

import os
import platform
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import Extension, setup

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
X86_FLAGS = {
    "avx2": AVX2,
    "avx512": AVX512,
    "avx512_vnni": VNNI,
    "avx512_bf16": [*VNNI, "-mavx512bf16"],
}
FLAGS = {"x86_64": X86_FLAGS, "aarch64": {"neon_dot": ["-march=armv8.2-a+dotprod"]}}
INSTRUCTION_SETS = {"portable": [], **FLAGS.get(platform.machine(), {})}
SOURCE = Path("csrc")
# The extension's own flags come last, so a level in CXXFLAGS holds only if they name none.
LEVEL = [] if any(f.startswith("-O") for f in os.getenv("CXXFLAGS", "").split()) else ["-O3"]


class BuildPerInstructionSet(build_ext):
    """Gives each file in isa/ its own flags, so that one binary runs on any processor."""

    def build_extension(self, ext: Extension) -> None:
        compile_file = self.compiler._compile

        def compile_with_flags(
            obj: str, source: str, suffix: str, cc: list[str], extra: list[str], macros: list[str]
        ) -> None:
            flags = INSTRUCTION_SETS.get(Path(source).stem, [])
            compile_file(obj, source, suffix, cc, [*extra, *flags], macros)

        self.compiler._compile = compile_with_flags
        super().build_extension(ext)


ParallelCompile("MAX_JOBS").install()
setup(
    ext_modules=[
        Pybind11Extension(
            "torch_pypto._host",
            [f"{SOURCE}/isa/{name}.cpp" for name in INSTRUCTION_SETS]
            + sorted(str(path) for path in SOURCE.rglob("*.cpp") if path.parent.name != "isa"),
            include_dirs=[str(SOURCE)],
            depends=sorted(map(str, SOURCE.rglob("*.h"))),
            cxx_std=17,
            extra_compile_args=[*LEVEL, "-fopenmp", "-ffp-contract=fast", "-fno-math-errno"],
            extra_link_args=["-fopenmp"],
        )
    ],
    cmdclass={"build_ext": BuildPerInstructionSet},
)
