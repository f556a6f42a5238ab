"""What the documented install commands resolve to, read from the metadata. `make test-dist` runs real installs."""

import fnmatch
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

import relax_gsp
from docs.pages import PAGES, ROOT

FOLDERS = {"relax-gsp": ROOT} | {folder.name: folder for folder in (ROOT / "packages").iterdir()}
PROJECTS = {
    name: tomllib.loads((folder / "pyproject.toml").read_text())["project"] for name, folder in FOLDERS.items()
}
ROOT_EXTRAS = PROJECTS["relax-gsp"]["optional-dependencies"]
TRAINERS = {"llm": relax_gsp.LLM_PACKAGES, "swarm": relax_gsp.SWARM_PACKAGES}
# The arguments that the first release documented.
RELEASED = [
    "dist/*.whl",
    '"$REPO" "$REPO#subdirectory=packages/"{relax-{core,backends,rollout,dcs},gsp-{agents,buffers},swarm-{sim,zmq}}',
    "dist/*.whl 'relax-gsp[ray,megatron,lora,vision,agents,onnx,pettingzoo,box2d,coppeliasim,wandb]'",
    "dist/gsp_{agents,buffers}-*.whl",
    '"$REPO#subdirectory=packages/"gsp-{agents,buffers}',
    "./packages/gsp-buffers './packages/gsp-agents[gymnasium,onnx]'",
    "'./packages/swarm-sim[pettingzoo]'",
    "./packages/swarm-zmq",
    "dist/relax_dcs-*.whl",
    "dist/relax_{core,rollout}-*.whl",
    "dist/relax_{core,backends,dcs}-*.whl",
]
DOCUMENTED = re.findall(
    r"pip install ([^`\n]+)", "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ").replace("\\|", "|")
)


def requirements(name, extras=()):
    project = PROJECTS[name]
    lines = [*project["dependencies"], *(line for extra in extras for line in project["optional-dependencies"][extra])]
    return [Requirement(line) for line in lines]


def needed_by(name, extras=()):
    """Every distribution that ours declare, directly or through each other."""
    needed = {name}
    for each in requirements(name, extras):
        needed |= needed_by(each.name, each.extras) if each.name in PROJECTS else {each.name}
    return needed


def located_by(argument):
    """Our projects to which a wheel pattern, a folder or a git URL leads."""
    pattern = argument.replace("URL#subdirectory=", "").replace("URL", ".").removeprefix("./")
    return {
        name
        for name, folder in FOLDERS.items()
        for place in (folder.relative_to(ROOT).as_posix(), f"dist/{name.replace('-', '_')}-1-py3-none-any.whl")
        if fnmatch.fnmatch(place, pattern)
    }


@pytest.mark.parametrize("arguments", sorted({*RELEASED, *DOCUMENTED}))
def test_installs_never_look_one_of_our_names_up(arguments):
    located, needed = set(), set()
    expanded = subprocess.check_output(["bash", "-fc", f"REPO=URL; printf '%s\\n' {arguments}"], text=True)
    for argument, extras in re.findall(r"^([^[\n]+)(?:\[(.*)\])?$", expanded, re.MULTILINE):
        located |= (names := located_by(argument))
        for name in names or {argument} & PROJECTS.keys():
            needed |= needed_by(name, re.findall(r"[\w-]+", extras))
    assert needed & PROJECTS.keys() == located
    assert located or arguments not in RELEASED


@pytest.mark.parametrize("extra", sorted(ROOT_EXTRAS.keys() - TRAINERS.keys()))
def test_installs_an_extra_names_no_package_of_ours(extra):
    assert needed_by("relax-gsp", [extra]) & PROJECTS.keys() == {"relax-gsp"}


@pytest.mark.parametrize(
    ("extra", "package", "its_extra"),
    [
        ("agents", "relax-rollout", "agents"),
        ("coppeliasim", "swarm-zmq", "coppeliasim"),
        ("lora", "relax-backends", "lora"),
        ("megatron", "relax-backends", "megatron"),
        ("onnx", "gsp-agents", "onnx"),
        ("ray", "relax-core", "ray"),
        ("ray", "relax-rollout", "scaling"),
        ("reasoning-gym", "relax-rollout", "reasoning-gym"),
        ("vision", "relax-backends", "vision"),
        ("vision", "relax-rollout", "vision"),
        ("vmas", "gsp-agents", "vmas"),
    ],
)
def test_installs_an_extra_repeats_that_of_its_package(extra, package, its_extra):
    repeated = {*PROJECTS["relax-gsp"]["dependencies"], *ROOT_EXTRAS[extra]}
    assert set(PROJECTS[package]["optional-dependencies"][its_extra]) <= repeated


@pytest.mark.parametrize(("trainer", "unwanted"), [("llm", {"gymnasium"}), ("swarm", {"transformers"})])
def test_installs_a_trainers_packages_bring_all_that_its_app_needs_and_no_more(trainer, unwanted):
    """The documented commands name the packages, and leave the trainer's extra out."""
    brought = set().union(*map(needed_by, ["relax-gsp", *TRAINERS[trainer]]))
    assert needed_by("relax-gsp", [trainer]) == brought
    assert not brought & unwanted


@pytest.mark.parametrize("name", PROJECTS)
def test_installs_siblings_depend_on_ranges_that_hold_the_current_versions(name):
    for each in requirements(name, PROJECTS[name].get("optional-dependencies", ())):
        if each.name in PROJECTS.keys() - {name}:
            assert {bound.operator for bound in each.specifier} == {">=", "<"}, each
            assert PROJECTS[each.name]["version"] in each.specifier, each


@pytest.mark.parametrize(
    ("command", "missing"), [("train-llm", "relax-dcs"), ("train-swarm", "gsp-agents"), ("serve-swarm", "swarm-zmq")]
)
def test_installs_a_command_without_its_packages_says_what_to_install(command, missing, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, missing.replace("-", "_"), None)
    with pytest.raises(SystemExit, match=r"^2$"):
        getattr(relax_gsp, PROJECTS["relax-gsp"]["scripts"][command].removeprefix("relax_gsp:"))()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: {command} needs {missing}. ")
    assert f"./packages/{missing}" in line
