"""Tests of scenario loading: inheritance, overrides, paths, YAML parsing and error messages."""

import pytest

import hil
from hil_scenarios.config.loader import load_scenario


@pytest.fixture
def write_scenario(tmp_path):
    """Return a function that writes text or bytes to a scenario file and returns its path."""

    def write_scenario(text, name="mine.yaml"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write_scenario


@pytest.mark.parametrize("name", hil.scenarios())
def test_scenario_resolution_is_idempotent(name, write_scenario):
    assert hil.show(write_scenario(hil.show(name))) == hil.show(name)


def test_extends_inherits_unset_keys(write_scenario):
    write_scenario("extends: liver-hifu-paper\nlimits: {error_mm_rms: 2}", "base.yaml")
    scenario = load_scenario(
        write_scenario("extends: base.yaml\ntransport: {delay_ms: 25}"), {"seed": "7"}
    )
    assert (scenario.transport.delay_ms, scenario.transport.jitter_ms) == (25, 0)
    assert (scenario.limits.error_mm_rms, scenario.seed, scenario.description) == (2, 7, None)


def test_load_scenario_does_not_mutate_overrides():
    overrides = {"transport": {"delay_ms": 25}, "transport.jitter_ms": 0}
    assert load_scenario("liver-hifu", overrides).transport.delay_ms == 25
    assert overrides["transport"] == {"delay_ms": 25}


def test_leading_tilde_in_file_name_is_literal(tmp_path, monkeypatch, write_scenario):
    monkeypatch.chdir(tmp_path)
    write_scenario("extends: liver-mlc\nplan: {file: ~old plan.dcm}", "~copy.yaml")
    assert load_scenario("~copy.yaml").plan.file == tmp_path / "~old plan.dcm"


def test_changing_kind_drops_inherited_options():
    assert (
        load_scenario("liver-hifu-gated", {"controller.kind": "track"}).controller.kind == "track"
    )
    scenario = load_scenario("liver-hifu", {"breathing.period_s": 3, "breathing.kind": "sinusoid"})
    assert scenario.breathing.options.period_s == 3


def test_paths_are_relative_to_their_file_or_the_working_directory(
    write_scenario, tmp_path, monkeypatch
):
    path = write_scenario("extends: recorded-hifu\nscanner: {file: cine.npz}")
    monkeypatch.chdir(tmp_path.parent)
    scenario = load_scenario(path, {"reference.file": "a: [1].csv"})
    assert scenario.scanner.options.file == tmp_path / "cine.npz"
    assert scenario.reference.file == tmp_path.parent / "a: [1].csv"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_scalars_are_parsed_by_field_type_in_any_encoding(write_scenario, encoding):
    text = "seed: 010\r\ntransport: {loss: 1e-3}\r\ndescription: off\r\npredictor: {kind: Hold}"
    scenario = load_scenario(write_scenario(text.encode(encoding)))
    assert (scenario.seed, scenario.transport.loss) == (10, 0.001)
    assert (scenario.description, scenario.predictor.kind) == ("off", "hold")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "seed: 1\ntransport:\n  delay: 5",
            "line 3: transport.delay: unknown key; did you mean delay_ms",
        ),
        ("duration_ms: 5", "line 1: duration_ms: unknown key; did you mean duration_s"),
        ("seed: 1\nseed: 2", "line 2: seed is given twice"),
        ("transport: {loss: 5}", "transport.loss: '5' is not allowed; .* less than or equal to 1"),
        ("transport: {delay_ms: yes}", "transport.delay_ms: 'yes' is not allowed"),
        ("transport: {delay_ms: .nan}", "transport.delay_ms"),
        ("duration_s: 1e9", "duration_s: .* 14400"),
        (
            "predictor: {kind: adaptiv}",
            "predictor.kind: unknown kind 'adaptiv'; did you mean adaptive",
        ),
        ("predictor: hold", "predictor: write it as a section"),
        ("transport: 5", "transport: write it as a section"),
        ("predictor: {kind: hold, ridge_mm2: 2}", "this kind takes no options"),
        ("events:\n- {kind: cough, at: 3}", "line 2: events.0.at: unknown key; did you mean at_s"),
        ("events: [{at_s: 3}]", "events.0.kind: is missing; choose from cough"),
        ("events: [{kind: cough}]", "events.0.at_s: is missing"),
        ("scanner: {matrix: [128]}", "scanner.matrix: write it as a full list"),
        ("scanner: {acquisition_ms: 150}", "longer than the frame period"),
        ("reference: {file: a.csv}", "reference: has no effect with scanner kind epi"),
        ("extends: liver-hify", "did you mean liver-hifu"),
        ("extends: mine.yaml", "leads back"),
        ("format: 2", "format"),
        ("a: &a [*a]", "aliased"),
        ("seed: [1", "not valid YAML"),
        (b"\x89PNG\x00\xff", "not valid YAML"),
        ("", "holds no keys"),
    ],
)
def test_invalid_scenario_error_names_file_key_and_fix(write_scenario, text, message):
    with pytest.raises(hil.InputError, match=message) as error:
        load_scenario(write_scenario(text))
    assert "mine.yaml" in str(error.value)
