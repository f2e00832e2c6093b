"""A script written against the release's commands, files and routes keeps working."""

import pytest

import fieldmark
from tests.release import common, use_commands

pytestmark = pytest.mark.xdist_group("release-commands")

SURFACE = common.read_json(common.HERE / "surface.json")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return common.use_commands(tmp_path_factory.mktemp("release-commands"))


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_a_command_accepts_its_flags(command, monkeypatch):
    """Flags are parsed before --help is obeyed, and their values are not."""
    monkeypatch.setattr("sys.argv", [])  # so that it is restored
    flags = [f"{flag}1" if flag.endswith("=") else flag for flag in SURFACE["flags"][command]]
    assert use_commands.call(command, *flags, "--help")[0] == 0
    assert use_commands.call(command, "-h")[0] == 0
    assert use_commands.call(command, "--no-such-flag", "--help")[0] == 2


def test_the_package_runs_as_a_module(tmp_path):
    done = common.run_python("-m", "fieldmark", "--version", cwd=tmp_path)
    assert (done.returncode, done.stdout.split()) == (0, ["fieldmark", fieldmark.__version__])
    assert common.run_python("-m", "fieldmark", "no-such-command", cwd=tmp_path).returncode == 2


def test_exit_and_http_statuses_are_the_same(seen):
    assert seen["status"] == SURFACE["status"]


def test_the_same_files_are_written(seen):
    assert [name for name in SURFACE["files"] if not seen["files"][name]] == []


@pytest.mark.parametrize("name", SURFACE["json"])
def test_json_keeps_its_keys_and_their_types(name, seen):
    assert set(SURFACE["json"][name]) - common.key_paths(seen["json"][name]) == set()


@pytest.mark.parametrize("name", SURFACE["csv"])
def test_a_spreadsheet_starts_with_the_same_columns(name, seen):
    columns = SURFACE["csv"][name]
    assert seen["csv"][name][: len(columns)] == columns


def test_onnx_keeps_its_input_and_its_first_outputs(seen):
    outputs = SURFACE["onnx"]["outputs"]
    assert seen["onnx"]["inputs"] == SURFACE["onnx"]["inputs"]
    assert seen["onnx"]["outputs"][: len(outputs)] == outputs


def test_the_reproduction_plans_keep_their_names(seen):
    (plans,) = seen["json"]["reproduce --list"]
    assert {plan["name"] for plan in plans} >= set(SURFACE["plans"])


def test_no_module_hides_a_public_name_once_every_command_has_run(seen):
    names = [path.split(".")[1] for path in SURFACE["signatures"] if path.count(".") == 1]
    assert [name for name in names if not seen["callable"][name]] == []
