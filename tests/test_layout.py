"""What docs/development.md promises of the source, beyond the layers that import-linter holds."""

import ast
import graphlib
import re

import grimp
from support import ROOT

FILES = sorted(file for file in (ROOT / "cfx_dist").rglob("*.py") if not file.stem.startswith("__"))


def test_no_two_files_differ_only_by_a_plural_or_a_suffix():
    names = {file.stem for file in FILES}
    assert len({re.sub(r"(.)\1?(e?s|e|ing|ers?|ed|ion|ors?)?$", r"\1", name) for name in names}) == len(names)


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("cfx_dist", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)


def private_names(file):
    """Those that it imports, or reads from something other than itself."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted = ".".join([getattr(node, "module", ""), *(alias.name for alias in node.names)])
            yield from re.findall(r"\._[a-z]\w*", dotted)
        elif (
            isinstance(node, ast.Attribute)
            and re.match("_[a-zA-Z]", node.attr)
            and ast.unparse(node.value) not in ("self", "cls")
        ):
            yield node.attr


def test_one_file_holds_every_private_name_of_another_library():
    of_named_tuples = {"_asdict", "_replace"}  # which are public
    assert [file.name for file in FILES if set(private_names(file)) - of_named_tuples] == ["compat.py"]
