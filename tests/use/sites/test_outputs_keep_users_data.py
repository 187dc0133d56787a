"""A command replaces only what that same command wrote, and only once the new result is whole."""

import errno
import shutil
from pathlib import Path

import pandas as pd
import pytest

import nucfl

SWEEP = """
[base]
rounds = 1
data = { clients = 2, limit = 200 }
training = { epochs = 1, device = "cpu" }
[methods]
plain = {}
"""
OWN = b'{"the user\'s own": "file"}\n'
FOLDER_COMMANDS = {
    "adapt": (["adapt", "run", "new.csv"], ["site.json", "model.safetensors", "report.html"]),
    "audit": (["audit", "outputs.csv"], ["audit.json", "report.html"]),
    "monitor": (["monitor", "run", "new.csv"], ["monitor.json", "report.html", "lock"]),
    "compare": (
        ["compare", "sweep.toml"],
        [
            "table.csv",
            "table.md",
            "runs.csv",
            "comparison.html",
            "runs/base/plain/seed-0/trained/a",
        ],
    ),
    "provision": (
        ["provision", "--server", "localhost:9092", "--sites", "a"],
        ["register.json", "ca.key", "ca.crt", "a/site.key", "server/server.key"],
    ),
}


@pytest.fixture(autouse=True)
def work(finished, draw, save, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finished(coverage=0.9), save(draw(1, 200)), save(draw(2, 150), "other.csv")
    Path("sweep.toml").write_text(SWEEP)
    assert command("predict", "run", "new.csv", "--out", "outputs.csv")[0] == 0


def snapshot(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def put(path, content=OWN):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


@pytest.fixture
def refused(command):
    def check(*arguments):
        before = snapshot()
        status, said = command(*arguments)
        assert status == 2, said
        assert before.items() <= snapshot().items()
        return said

    return check


@pytest.mark.parametrize("arguments", [("predict", "run", "new.csv"), ("export", "run")])
def test_a_training_file_a_checkpoint_and_another_model_are_never_replaced(refused, arguments):
    put("run/checkpoint/server.safetensors")
    shutil.copytree("run", "second")
    Path("link.csv").symlink_to("t.csv")
    for name in ("t.csv", "link.csv", "second/model.safetensors", "sweep.toml"):
        assert name in refused(*arguments, "--out", name)
    for name in ("checkpoint/server.safetensors", "model.safetensors", "site.json"):
        assert name in refused(*arguments, "--out", f"run/{name}")


def test_predictions_replace_earlier_predictions_and_an_empty_file(command):
    Path("empty.csv").touch()
    for name in ("outputs.csv", "empty.csv"):
        for data, rows in (("other.csv", 150), ("new.csv", 200)):
            assert command("predict", "run", data, "--out", name)[0] == 0
            assert len(pd.read_csv(name)) == rows


@pytest.mark.parametrize(
    "edit",
    [
        lambda table: table.assign(comment="seen"),
        lambda table: table.insert(1, "comment", "seen") or table,
        lambda table: table.assign(input_label="flu"),
        lambda table: table.assign(decision="refer"),
    ],
)
@pytest.mark.parametrize("name", ["outputs.csv", "copy.csv"])
def test_predictions_that_the_user_edited_are_the_users_data(refused, edit, name):
    edit(pd.read_csv("outputs.csv")).to_csv(name, index=False)
    assert name in refused("predict", "run", "new.csv", "--out", name)


def test_predictions_without_a_receipt_give_way_only_to_the_same_bytes(command, refused):
    shutil.copy("outputs.csv", "copy.csv")
    refused("predict", "run", "other.csv", "--out", "copy.csv")
    assert command("predict", "run", "new.csv", "--out", "copy.csv")[0] == 0
    assert command("predict", "run", "other.csv", "--out", "copy.csv")[0] == 0


@pytest.mark.slow
def test_an_export_replaces_only_an_export(command, refused):
    refused("export", "run", "--out", "outputs.csv")
    assert command("export", "run")[0] == 0
    refused("predict", "run", "new.csv", "--out", "model.onnx")
    assert command("adapt", "run", "new.csv", "--out", "own")[0] == 0
    before = Path(shutil.copy("model.onnx", "copy.onnx")).read_bytes()
    assert command("export", "own", "--out", "copy.onnx")[0] == 0
    assert Path("copy.onnx").read_bytes() != before


@pytest.mark.parametrize(
    ("name", "file"), [(name, f) for name, (_, files) in FOLDER_COMMANDS.items() for f in files]
)
def test_a_users_file_with_the_name_of_a_result_is_kept(refused, name, file):
    put(Path("out", file))
    refused(*FOLDER_COMMANDS[name][0], "--out", "out")


@pytest.mark.parametrize("name", FOLDER_COMMANDS)
def test_a_file_is_not_taken_for_a_folder(refused, name):
    refused(*FOLDER_COMMANDS[name][0], "--out", "t.csv")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adapt", "audit", "monitor"])
def test_a_folder_of_results_gives_way_only_to_the_same_command(command, refused, name):
    arguments = [*FOLDER_COMMANDS[name][0], "--out", "out"]
    assert command(*arguments)[0] == 0
    for other in {"adapt", "audit", "monitor"} - {name}:
        refused(*FOLDER_COMMANDS[other][0], "--out", "out")
    put("out/plots/own.svg")
    assert command(*arguments)[0] == 0
    for receipt in Path("out").glob(".*.nucfl"):  # as in a folder that an earlier release wrote
        receipt.unlink()
    assert command(*arguments)[0] == 0
    assert Path("out/plots/own.svg").read_bytes() == OWN


def test_a_report_replaces_only_a_models_page(command, refused):
    command("adapt", "run", "new.csv", "--out", "own")
    assert command("report", "own")[0] == 0
    put("own/report.html")
    refused("report", "own")
    Path("own/report.html").unlink()
    assert command("monitor", "own", "other.csv", "--out", "own")[0] == 0
    refused("report", "own")


def test_provisioning_again_leaves_a_folder_that_took_a_kits_place(command, refused):
    command("provision", "--server", "localhost:9092", "--sites", "a")
    shutil.rmtree("kits/a")
    put("kits/a/kit.json")
    assert command("provision", "--server", "localhost:9093")[0] == 0
    assert Path("kits/a/kit.json").read_bytes() == OWN
    shutil.rmtree("kits/server")
    put("kits/server/kit.json")
    refused("provision", "--sites", "b")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "failing"),
    [("adapt", file) for file in ("site.json", "model.safetensors", "report.html")]
    + [("audit", "report.html"), ("monitor", "report.html")],
)
def test_a_full_disk_leaves_the_earlier_result_in_service(command, monkeypatch, name, failing):
    command("predict", "run", "other.csv", "--out", "other-outputs.csv")
    *start, _ = FOLDER_COMMANDS[name][0]
    assert command(*FOLDER_COMMANDS[name][0], "--out", "out")[0] == 0
    before, write = snapshot("out"), Path.write_bytes

    def fill_disk(path, content):
        if path.name.startswith(failing):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", fill_disk)
    data = "other-outputs.csv" if name == "audit" else "other.csv"
    status, said = command(*start, data, "--out", "out")
    assert status == 2 and "No space left" in said
    assert snapshot("out") == before and not list(Path("out").glob("earlier-*"))


@pytest.mark.slow
@pytest.mark.parametrize("moves", range(4))
def test_a_site_has_a_model_wherever_the_swap_is_cut_short(command, monkeypatch, moves):
    command("adapt", "run", "new.csv", "--out", "own")
    first, replace = Path("own/model.safetensors").read_bytes(), Path.replace
    done = []

    def stop(path, target):
        if Path(target).parent == Path("own"):
            if len(done) == moves:
                raise KeyboardInterrupt
            done.append(target)
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stop)
        command("adapt", "run", "other.csv", "--out", "own")
    assert nucfl.load("own").card.site in ("new", "other")
    assert command("adapt", "run", "other.csv", "--out", "own")[0] == 0
    assert Path("own/earlier-1/model.safetensors").read_bytes() == first


def test_the_same_model_is_not_set_aside_and_scratch_files_go(command):
    command("adapt", "run", "new.csv", "--out", "own")
    put("own/model.safetensors.0123abcd.partial")
    put("own/site.json.0123abcd.partial/model.safetensors")
    put("own/download.partial")
    assert command("adapt", "run", "new.csv", "--out", "own")[0] == 0
    names = {path.name for path in Path("own").iterdir()}
    ours = {"model.safetensors", "site.json", "report.html", "plots", "tables"}
    assert names == ours | {"download.partial"}


def test_the_earlier_models_plots_go_with_it(command, draw, save):
    command("adapt", "run", "new.csv", "--out", "own", "--set", "evaluation.positive=flu")
    drawn = {path.name for path in Path("own/plots").iterdir()}
    command("adapt", "run", save(draw(3, 200), "x.csv"), "--out", "own")
    assert {path.name for path in Path("own/earlier-1/plots").iterdir()} == drawn
    assert {path.name for path in Path("own/plots").iterdir()} < drawn


def test_a_fit_without_labels_never_replaces_one_with_them(command, refused, draw, save):
    unlabelled = save(draw(3, 200).drop(columns="label"), "x.csv")
    for data in (unlabelled, unlabelled, "new.csv"):
        assert command("adapt", "run", data, "--out", "own")[0] == 0
    assert "fitted with them" in refused("adapt", "run", unlabelled, "--out", "own")


@pytest.mark.slow
def test_repeated_deliveries_leave_one_model(run, real_sites):
    sites = real_sites()
    sites.start("a", out=Path("own"))
    for resume in (False, True, True):
        run({"rounds": 1}, Path("out"), sites, resume)
    assert nucfl.load("own").card.site == "a" and not list(Path("own").glob("earlier-*"))


def test_a_delivery_to_a_full_disk_leaves_the_sites_model_in_service(
    command, run, real_sites, monkeypatch
):
    command("adapt", "run", "new.csv", "--out", "own")
    before, write = snapshot("own"), Path.write_bytes

    def fill_disk(path, content):
        if path.parts[0] == "own" and path.name.startswith("model"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", fill_disk)
    sites = real_sites()
    sites.start("a", out=Path("own"))
    assert run({"rounds": 1}, engine=sites).summary["undelivered"] == ["a"]
    assert snapshot("own") == before and nucfl.load("own").card.site == "new"


def test_an_audit_takes_a_folder_that_holds_only_a_receipt_and_scratch_files(command):
    command("audit", "outputs.csv", "--out", "out")
    Path("out/plots").rename("out/audit.json.0123abcd.partial")
    Path("out/audit.json").unlink(), Path("out/report.html").unlink()
    assert command("audit", "outputs.csv", "--out", "out")[0] == 0
    assert not list(Path("out").glob("*.partial"))
