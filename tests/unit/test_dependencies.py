"""pyproject.toml declares what the source imports, and nothing else."""

import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
OWN = {"mesh", "sidecar", "triton_mesh"}


def test_every_import_is_declared_and_every_dependency_is_imported():
    extras = [lines for name, lines in PROJECT["optional-dependencies"].items() if name != "dev"]
    declared = {
        canonicalize_name(Requirement(line).name)
        for lines in (PROJECT["dependencies"], *extras)
        for line in lines
    }
    graph = grimp.build_graph(*OWN, include_external_packages=True, cache_dir=None)
    imported = {name.partition(".")[0] for name in graph.modules} - OWN - sys.stdlib_module_names
    # The launcher runs inside MLServer, and nothing else may import that.
    in_mlserver = graph.find_descendants("sidecar.runtimes.mlserver.launcher")
    assert graph.find_modules_that_directly_import("mlserver") <= in_mlserver
    imported.remove("mlserver")
    installed = packages_distributions()
    providers = {name: set(map(canonicalize_name, installed.get(name, ()))) for name in imported}

    assert [name for name in imported if not providers[name] & declared] == []
    assert declared - set().union(*providers.values()) == set()
