import json

import pytest

from prism_infer.cli import main
from tiny import TOOLS, make_policy


@pytest.fixture
def generate(tmp_path):
    make_policy().save_pretrained(tmp_path / "p")
    return lambda *flags: main(
        ["generate", f"{tmp_path}/p", "--dtype", "float32", "--max-new-tokens", "6", *map(str, flags)]
    )


def test_one_prompt(generate, capsys):
    generate("--weights", "a=0.7, b=0.3", "hi")
    assert capsys.readouterr().out == make_policy().generate(["hi"], {"a": 7, "b": 3}, max_new_tokens=6)[0].text + "\n"


@pytest.mark.parametrize("prompt", ["null", "007", "a: [b", "--not-a flag", "--in a word", "{}"])
def test_a_prompt_stays_text(generate, capsys, prompt):
    generate("--top-k", 0, "--top_p=1", prompt)
    assert capsys.readouterr().out == make_policy().generate([prompt], max_new_tokens=6)[0].text + "\n"


def test_help_does_not_show_the_api_key(monkeypatch, capsys):
    monkeypatch.setenv("PRISM_API_KEY", "hunter2")
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    printed = capsys.readouterr().out
    assert "PRISM_API_KEY" in printed and "hunter2" not in printed


@pytest.mark.parametrize(
    ("weights", "message"), [("a=1", "leave out 'b'"), ("a=x,b=1", "cannot read"), ("a=1,a=2", "twice")]
)
def test_bad_weights(generate, weights, message):
    with pytest.raises(SystemExit, match=message):
        generate("hi", "--weights", weights)


def test_a_file_as_people_save_it(generate, tmp_path):
    rows = [
        {"prompt": "é\u2028", "id": 7},
        {"messages": [{"role": "user", "content": "b"}], "weights": {"a": 1, "b": 0}},
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes("\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode("utf-8-sig"))
    generate("--input", source, "--output", output, "--temperature", 1, "--seed", 3, "--max-batch-size", 1)
    expected = make_policy().generate(
        ["é\u2028", "b"], [None, {"a": 1, "b": 0}], max_new_tokens=6, temperature=1, seed=3
    )
    written = [json.loads(line) for line in output.read_text().splitlines()]
    assert [row["completion"] for row in written] == [out.text for out in expected] and written[0]["id"] == 7
    with pytest.raises(SystemExit, match="exists"):
        generate("--input", source, "--output", source)


@pytest.mark.parametrize("line", ["{", '{"text": "a"}', '{"prompt": "a", "weights": {"a": 1}}', '{"prompt": 3}'])
def test_a_bad_line_is_named_before_anything_is_written(generate, tmp_path, line):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n\n' + line)
    with pytest.raises(SystemExit, match="line 3"):
        generate("--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()


def test_strength_as_a_flag_and_on_a_line(generate, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text('{"prompt": "hi"}\n{"prompt": "hi", "strength": 1}')
    generate("--input", tmp_path / "in.jsonl", "--weights", "a=1,b=0", "--strength", 4)
    written = [json.loads(line)["completion"] for line in capsys.readouterr().out.splitlines()]
    expected = make_policy().generate(["hi"] * 2, {"a": 1, "b": 0}, strength=[4, 1], max_new_tokens=6)
    assert written == [reply.text for reply in expected] and written[0] != written[1]


@pytest.fixture
def batch(generate, tmp_path):
    def run(rows, *flags):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
        generate("--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl", *flags)
        return [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]

    return run


def test_a_killed_batch_continues_and_no_other_does(batch, tmp_path):
    rows, flags, output = (
        [{"prompt": f"q{i}"} for i in range(6)],
        ("--temperature", 1, "--seed", 0),
        tmp_path / "out.jsonl",
    )
    whole = batch(rows, *flags)
    output.write_text(half := output.read_text()[: output.stat().st_size // 2 + 5])
    for other_rows, other_flags, message in [
        (rows, ("--temperature", 1, "--seed", 1), "other sampling settings"),
        (rows, (*flags, "--weights", "a=1,b=0"), "other weights"),
        (rows[::-1], flags, "line 1 of .* does not answer"),
    ]:
        with pytest.raises(SystemExit, match=message):
            batch(other_rows, *other_flags)
        assert output.read_text() == half
    assert batch(rows, *flags) == whole == batch(rows, *flags)
    make_policy(initializer_range=0.1).save_pretrained(tmp_path / "p")
    with pytest.raises(SystemExit, match="other model weights"):
        batch(rows, *flags)


def test_a_lines_own_settings_are_used_or_refused(batch):
    for row, message in [({"response_format": {"type": "yaml"}}, "response_format must"), ({"top_p": "x"}, "top_p")]:
        with pytest.raises(SystemExit, match=f"line 1.*{message}"):
            batch([{"prompt": "hi"} | row])
    settings = [{"max_tokens": 2}, {"temperature": 1, "seed": 3}, {"tools": TOOLS}]
    expected = [
        make_policy().generate(["hi"], **{"max_new_tokens": 6} | options)[0].text
        for options in ({"max_new_tokens": 2}, *settings[1:])
    ]
    assert [row["completion"] for row in batch([{"prompt": "hi"} | own for own in settings])] == expected
