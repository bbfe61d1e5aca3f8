"""Runs the CUDA sources on the host, in place of `lipkernels.cuda.runtime.launch`."""

import ctypes
import re
import subprocess
from pathlib import Path

HEADER = Path(__file__).parent / "kernels" / "thread_blocks.h"


def kernel_names(program):
    return re.findall(r"__launch_bounds__\(THREADS \* THREADS.*\)\n(\w+)\(", program.source)


class Emulator:
    def __init__(self, folder):
        self.folder, self.libraries = folder, {}

    def launch(self, program, name, blocks, *args):
        if program not in self.libraries:
            path = self.folder / f"{len(self.libraries)}.so"
            source = program.source + "".join(f"EXPORT({n})\n" for n in kernel_names(program))
            command = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-include", HEADER]
            subprocess.run(
                [*command, "-o", path, "-x", "c++", "-"], input=source.encode(), check=True
            )
            self.libraries[program] = ctypes.CDLL(path)
        values = [a if isinstance(a, int) else 0 if a is None else a.data_ptr() for a in args]
        kinds = "".join("i" if isinstance(a, int) else "p" for a in args).encode()
        packed = (ctypes.c_longlong * len(values))(*values)
        assert self.libraries[program][f"launch_{name}"](blocks, packed, kinds) == 0
