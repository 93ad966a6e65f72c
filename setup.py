"""Builds the native parts: the hot Python loops through Cython, and the C through make."""

import subprocess
from pathlib import Path

from Cython.Build import cythonize
from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithMake(build_py):
    def run(self) -> None:
        subprocess.run(["make", "--silent"], check=True)
        super().run()


# A module is compiled if a .pxd file beside it gives its C types.
compiled = [str(path.with_suffix(".py")) for path in Path("memtrace").rglob("*.pxd")]
directives = {
    "annotation_typing": False,
    "boundscheck": False,
    "cdivision": True,
    "infer_types": True,
    "initializedcheck": False,
    "wraparound": False,
}
setup(
    cmdclass={"build_py": BuildWithMake},
    ext_modules=cythonize(compiled, build_dir="build", compiler_directives=directives),
)
