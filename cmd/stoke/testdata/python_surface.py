"""Print a package's exported names and the ways to call each, one a line.

It reads the source and imports nothing, so it needs no PyTorch.
"""

import ast
import re
import sys
from pathlib import Path

PACKAGE = Path(sys.argv[1])


def parse(module):
    return ast.parse((PACKAGE / f"{module}.py").read_text())


def definition(module, name):
    """Gives the statement that defines a name, following imports within the package."""
    for statement in parse(module).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef) and statement.name == name:
            return statement
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
            return statement
        if isinstance(statement, ast.AnnAssign) and ast.unparse(statement.target) == name:
            return statement
        if isinstance(statement, ast.ImportFrom) and statement.level == 1:
            for alias in statement.names:
                if (alias.asname or alias.name) == name:
                    return definition(statement.module, alias.name)
    sys.exit(f"{module}.py does not define {name}; define it, or take it out of __all__")


def print_calls(name, function, is_method=False):
    """Prints calls that work. A new optional parameter adds lines, and a required one changes them."""
    args = function.args
    positional = [arg.arg for arg in args.posonlyargs + args.args]
    if is_method:
        positional = positional[1:]
    keywords = zip(args.kwonlyargs, args.kw_defaults, strict=True)
    required = [f"{arg.arg}=" for arg, default in keywords if default is None]
    for count in range(len(positional) - len(args.defaults), len(positional) + 1):
        print(f"python {name}({', '.join(positional[:count] + required)})")
    for arg in args.args + args.kwonlyargs:
        if arg.arg != "self":
            print(f"python {name}(..., {arg.arg}=)")
    if args.vararg:
        print(f"python {name}(..., *args)")
    if args.kwarg:
        print(f"python {name}(..., **kwargs)")


def print_class(name, body):
    for base in body.bases:
        print(f"python {name} is a {ast.unparse(base)}")
    for member in body.body:
        if not isinstance(member, ast.FunctionDef):
            continue
        if member.name == "__init__":
            print_calls(name, member, is_method=True)
        elif not member.name.startswith("_"):
            print_calls(f"{name}.{member.name}", member, is_method=True)
    for node in ast.walk(body):
        is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_stored and re.fullmatch(r"self\.[a-z]\w*", ast.unparse(node)):
            print(f"python {name}.{node.attr}")


for exported in ast.literal_eval(definition("__init__", "__all__").value):
    found, qualified = definition("__init__", exported), f"{PACKAGE.name}.{exported}"
    print(f"python {qualified}")
    if isinstance(found, ast.FunctionDef):
        print_calls(qualified, found)
    elif isinstance(found, ast.ClassDef):
        print_class(qualified, found)

for path in PACKAGE.glob("*.py"):
    for node in ast.walk(parse(path.stem)):
        if isinstance(node, ast.Constant) and re.fullmatch(r"STOKE_[A-Z0-9_]+", str(node.value)):
            print(f"variable python {node.value}")
