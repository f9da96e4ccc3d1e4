"""A repository that is imported whole answers as it does on a plain Triton, also as it changes."""

import json
import shutil
import tarfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from tests.support import stateful
from tests.support.harness import Mesh
from triton_mesh.commands.local import echo, traffic
from triton_mesh.commands.local.cluster import TritonServer
from triton_mesh.commands.local.process import wait_until

CODE = """
import os, sys
from pathlib import Path
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        self.args, self.calls = args, 0
        with open({journal!r}, "a") as journal:
            print(os.getppid(), {name!r}, file=journal)

    def execute(self, requests):
        given = pb.get_input_tensor_by_name(requests[0], "IN").as_numpy()
        self.calls += 1

        def call(model):
            reply = pb.InferenceRequest(
                model_name=model, inputs=[pb.Tensor("IN", given)], requested_output_names=["WHO"]
            ).exec()
            if reply.has_error():
                raise pb.TritonModelException(reply.error().message())
            return pb.get_output_tensor_by_name(reply, "WHO").as_numpy()[0].decode()

        {says}
        who = np.array([str(who)], dtype=object)
        return [pb.InferenceResponse([pb.Tensor("OUT", given), pb.Tensor("WHO", who)])]
"""
PLAIN = CODE[: CODE.index("        def call")] + CODE[CODE.index("        {says}") :]
MODELS = {
    "pre": "who = 'pre ' + self.args['model_version']",
    "inner": "who = 'inner'",
    "outer": "who = 'outer of ' + call('inner')",
    "by_file": "sys.path += [str(Path(__file__).parents[2])]; from common.words import who",
    "by_args": "who = open(os.path.dirname(self.args['model_repository']) + '/labels').read()",
    "by_dots": "who = open(pb.get_model_dir() + '/../../pre/vocabulary.txt').read()",
    "own_env": "who = 'own'",
    "shared_env": "who = 'shared'",
    "sized": "who = 'sized'",
}
ENSEMBLES = {"first": "pre", "second": "pre", "third": "by_dots", "fourth": "outer"}
STEP = """ensemble_scheduling { step { model_name: "%s" model_version: -1
  input_map { key: "IN" value: "IN" }
  output_map [{ key: "OUT" value: "OUT" }, { key: "WHO", value: "WHO" }] } }"""
CPU = "instance_group { kind: KIND_CPU count: %d }\n"
ENVIRONMENT = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "%s" } }'


def write_model(folder, says, journal, extra=""):
    (folder / "1").mkdir(parents=True)
    code = CODE if "call(" in says else PLAIN
    (folder / "1/model.py").write_text(
        code.format(journal=str(journal), name=folder.name, says=says)
    )
    (folder / "config.pbtxt").write_text(f'name: "{folder.name}"\n{echo.CONFIG}{CPU % 1}{extra}')


def write_ensemble(folder, step):
    (folder / "1").mkdir(parents=True)
    tensors = echo.CONFIG.replace('backend: "python"', 'platform: "ensemble"')
    (folder / "config.pbtxt").write_text(tensors + STEP % step)


def write(repository, journal):
    environments = {"own_env": "env.tar.gz", "shared_env": "../env.tar.gz"}
    for name, says in MODELS.items():
        path = environments.get(name)
        extra = ENVIRONMENT % f"$$TRITON_MODEL_DIRECTORY/{path}" if path else ""
        write_model(repository / name, says, journal, extra)
    for name, step in ENSEMBLES.items():
        write_ensemble(repository / name, step)
    (repository / "bert+crf" / "1").mkdir(parents=True)
    files = {
        "common/words.py": "who = 'common'",
        "labels": "cat dog",
        "pre/vocabulary.txt": "a b c",
        "sized/configs/big.pbtxt": f'name: "sized"\n{echo.CONFIG}{CPU % 3}',
        "bin/activate": "",
    }
    for name, text in files.items():
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).write_text(text)
    for place in ("env.tar.gz", "own_env/env.tar.gz"):
        with tarfile.open(repository / place, "w:gz") as tar:
            tar.add(repository / "bin", "bin")
    shutil.rmtree(repository / "bin")


class Sides:
    def __init__(self, mesh, plain, source, journal):
        self.mesh, self.plain, self.source, self.journal = mesh, plain, source, journal
        self.addresses = plain.address, mesh.nodes[0].address

    def both(self, ask):
        """The answer, which is the same from each."""
        answers = []
        for address in self.addresses:
            with traffic.client(address) as client:
                answers.append(ask(client))
        assert answers[0] == answers[1]
        return answers[0]

    def loads(self, name):
        """In the mesh's Triton. It starts one process for each instance."""
        return (
            self.journal.read_text()
            .splitlines()
            .count(f"{self.mesh.nodes[0].triton.process.pid} {name}")
        )


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repositories")
    source, journal = folder / "source", folder / "loads"
    write(source, journal)
    with ExitStack() as stack:
        mesh = stack.enter_context(Mesh(folder))
        mesh.tell_tritons("--model-config-name=big")
        plain = TritonServer(mesh.triton, folder / "plain")
        stack.callback(plain.kill)
        shutil.copytree(source, plain.models, dirs_exist_ok=True)
        plain.start()
        mesh.start(1)
        sides = Sides(mesh, plain, source, journal)
        sides.imported = mesh.cli("import", source)
        assert sides.imported.returncode == 0, sides.imported.stderr
        for name in (*MODELS, *ENSEMBLES):
            mesh.await_state(name, "ready")
        with traffic.client(plain.address) as client:
            for name in (*MODELS, *ENSEMBLES):
                client.load_model(name)
        yield sides
        assert "Traceback" not in mesh.nodes[0].sidecar.log.read_text()


@pytest.mark.parametrize("model", [*MODELS, *ENSEMBLES])
def test_each_model_answers_and_describes_itself_alike(sides, model):
    def config(client):
        found = client.get_model_config(model).config
        if model == "shared_env":  # Triton gives its absolute path.
            assert found.parameters.pop("EXECUTION_ENV_PATH")
        return found

    sides.both(lambda client: traffic.ask(client, model))
    sides.both(config)
    sides.both(lambda client: client.get_model_metadata(model, as_json=True))


def test_import_says_what_it_found_and_what_it_left_out(sides):
    said = sides.imported.stdout
    assert "bert+crf is left out: 'bert+crf' cannot be a model's name" in said
    for line in ("outer needs inner", "fourth needs inner", "by_file needs common"):
        assert line in said


def test_the_config_that_triton_is_told_to_read_is_the_one_that_is_sized(sides):
    assert "3 instances" in sides.mesh.cli("explain", "sized").stdout


def test_a_step_of_two_ensembles_is_loaded_once_and_counts_the_work_of_all(sides):
    names = {
        name for name in sides.mesh.in_triton(sides.mesh.nodes[0]) if "pre" in name.split("__")
    }
    assert len(names - {"pre"}) == 1  # That one is the helper of a model that reads its files.
    sides.both(lambda client: client.get_inference_statistics("pre").model_stats[0].inference_count)


def test_reloads_unpack_an_environment_no_more(sides):
    def unpacked():
        return set(Path("/tmp").glob("python_env_*/*"))

    loads, folders = sides.loads("own_env"), unpacked()
    for _ in range(3):
        assert sides.mesh.cli("reload", "own_env", "--wait").returncode == 0
    assert (sides.loads("own_env"), unpacked()) == (loads + 3, folders) and folders


def test_import_on_demand_keeps_the_settings_of_known_models(sides):
    again = sides.mesh.cli("import", sides.source, "--on-demand").stdout
    assert again.count(" unchanged") == len(MODELS) + len(ENSEMBLES)


def test_a_dry_run_refuses_what_cannot_work_and_warns_of_what_is_absent(sides):
    folder = sides.source.parent / "loose"
    for name in ("saved/saved_model.pb", "mnist/mnist-8.onnx", "keras/model.h5"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text("x")

    def dry_run(*names):
        models = [{"name": name, "source": str(folder / name)} for name in names]
        return sides.mesh.cli("apply", "-f", "-", "--dry-run", stdin=json.dumps(models))

    passed, unserved, refused = dry_run("absent"), dry_run("saved", "mnist"), dry_run("keras")
    assert (passed.returncode, passed.stdout.count("warning")) == (0, 1)
    assert (unserved.returncode, unserved.stderr.count("backend, which no node has")) == (1, 2)
    assert (refused.returncode, "model.h5 is a Keras model" in refused.stderr) == (1, True)


def test_a_model_that_was_never_called_serves_beside_its_broken_canary(sides):
    mesh, model = sides.mesh, sides.mesh.controlled("uncalled")
    mesh.deploy(model.spec(copies=0))
    model.write("v2", broken=True)
    mesh.deploy(model.spec("v2", copies=0, canary_percent=10))
    assert mesh.ask("uncalled") == "node-1 v1"
    assert mesh.cli("rollback", "uncalled", "--wait").returncode == 0


def test_a_callee_that_cannot_be_found_out_is_named_with_the_way_out(sides):
    write_model(sides.source.parent / "dynamic", "who = call('si' + 'zed')", sides.journal)
    sides.mesh.deploy(stateful.spec("dynamic", sides.source.parent / "dynamic"))
    with pytest.raises(InferenceServerException, match="list it under dynamic's helpers"):
        sides.mesh.ask("dynamic")


def test_a_sequence_on_a_helper_outlives_the_load_of_an_ensemble_that_has_it_as_a_step(sides):
    repository = sides.source.parent / "sequences"
    stateful.write(repository / "helper", "counter")
    stateful.write(repository / "caller", "echo")
    write_ensemble(repository / "user", "helper")
    sides.mesh.deploy(stateful.spec("caller", repository / "caller", helpers=("helper",)))
    with stateful.Connection(sides.mesh.nodes[0].triton.address) as triton:
        assert triton.infer(stateful.step("helper", 1, 5, start=True))[0] == 5
        sides.mesh.deploy(stateful.spec("user", repository / "user", helpers=("helper",)))
        assert triton.infer(stateful.step("helper", 1, 2, end=True))[0] == 7


def test_steps_that_are_no_models_of_their_own_answer_for_themselves(sides):
    sides.mesh.admin("delete", "by_dots")
    wait_until(lambda: "by_dots" not in {report.name for report in sides.mesh.admin("reports")})
    sides.both(lambda client: client.get_model_config("by_dots", as_json=True))
    sides.both(lambda client: client.get_model_metadata("by_dots", "1", as_json=True))
    sides.both(
        lambda client: [
            (s.name, s.inference_count)
            for s in client.get_inference_statistics("by_dots").model_stats
        ]
    )


def test_ensembles_follow_a_new_version_of_their_step(sides):
    for repository in (sides.source, sides.plain.models):
        shutil.copytree(repository / "pre" / "1", repository / "pre" / "2")
    sides.both(lambda client: client.load_model("pre"))
    for model in ("first", "second"):
        assert sides.both(lambda client, model=model: traffic.ask(client, model)) == "pre 2"
