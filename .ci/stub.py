"""Writes `jaxops/__init__.pyi`, in which each op is a function with its whole docstring.

An op is an object whose docstring is put together at import, so an editor cannot read it from the
source. With `--check`, this only fails if the stub is out of date.
"""

import ast
import inspect
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

import jaxops
from jaxops._ops.per_example.api import ClippedStep

STUB = Path(__file__).parents[1] / "jaxops" / "__init__.pyi"
HEAD = f'''# Written by .ci/stub.py from the docstrings. Do not edit.
"""{jaxops.__doc__}"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, type_check_only

from jax import Array

from jaxops._core.arguments import ArrayLike, Axis
from jaxops._core.op import Implementation
from jaxops._ops.clip.api import Tree
from jaxops._ops.cross_entropy.api import Reduction
from jaxops._ops.graph.api import ReductionName

__version__: str
'''


def _docstring(documented: Any) -> str:
    return textwrap.indent(f'"""{inspect.getdoc(documented)}\n"""', "    ")


def _function(name: str, public: Any, is_method: bool = False) -> str:
    written = inspect.unwrap(public if inspect.isfunction(public) else type(public).__call__)
    node: Any = ast.parse(textwrap.dedent(inspect.getsource(written))).body[0]
    if not is_method:
        node.args.args = [each for each in node.args.args if each.arg != "self"]
    returns = ast.unparse(node.returns).strip("'")
    return f"def {name}({ast.unparse(node.args)}) -> {returns}:\n{_docstring(public)}\n"


def _fields(name: str, public: Any) -> str:
    types = {key: "Any" if hint is Any else "Array" for key, hint in public.__annotations__.items()}
    fields = "".join(f"    {key}: {hint}\n" for key, hint in types.items())
    return f"class {name}(NamedTuple):\n{_docstring(public)}\n\n{fields}"


def _clipped_step() -> str:
    members = [_function(x, getattr(ClippedStep, x), True) for x in ("__call__", "explain")]
    sensitivity = vars(ClippedStep)["sensitivity"].fget
    members.append("@property\n" + _function("sensitivity", sensitivity, True))
    body = textwrap.indent("\n".join(members), "    ")
    return f"@type_check_only\nclass ClippedStep:\n{_docstring(ClippedStep)}\n\n{body}"


def stub() -> str:
    publics = {name: getattr(jaxops, name) for name in jaxops.__all__}
    parts = [(_fields if inspect.isclass(x) else _function)(name, x) for name, x in publics.items()]
    text = "\n".join([HEAD, *parts, _clipped_step()])
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(STUB)]
    return subprocess.run(command, input=text, text=True, stdout=subprocess.PIPE, check=True).stdout


if __name__ == "__main__":
    if "--check" not in sys.argv:
        STUB.write_text(stub())
    elif STUB.read_text() != stub():
        sys.exit(f"{STUB.name} is out of date: run python .ci/stub.py")
