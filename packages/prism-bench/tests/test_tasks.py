import pytest

from prism_bench import alpaca_task, tasks
from prism_bench.demo_task import MAX_TOKENS, brief, demo_prompts, thorough
from prism_bench.miniature import tasks as miniature
from prism_bench.miniature.model import make_tokenizer
from prism_bench.tasks import safety, science, tools
from prism_infer import PrismError
from prism_rewards import choice_correctness, choice_format, tool_correctness, tool_format, tool_length
from upstream import GOLD, write_data


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("answer_text", [False, True])
def test_science_loaders(data, answer_text):
    sets = {
        name: getattr(tasks, name)(data / name, answer_text=answer_text)
        for name in ("sciknoweval", "arc_easy", "scienceqa", "gpqa")
    }
    assert [len(rows) for rows in sets.values()] == [12, 12, 2, 12]
    assert sets["arc_easy"][0]["ground_truth"] == "C"
    system, text = (message["content"] for message in sets["scienceqa"][0]["prompt"])
    assert sets["scienceqa"][0]["prompt"][0]["role"] == "system" and system.index("</think>") < system.index("<answer>")
    assert text.startswith("h\nq\n") and "leak" not in text
    for rows in sets.values():
        columns = rows.to_dict()
        assert set(choice_format(columns["completion"], accept_text=answer_text, **columns)) == {1}
        assert set(choice_correctness(columns["completion"], **columns)) == {1}
    assert len(tasks.scienceqa(data / "scienceqa", subject="natural science", task="closed choice")) == 1
    with pytest.raises(PrismError, match="no usable rows"):
        tasks.scienceqa(data / "scienceqa", task="yes or no")


def test_gpqas_shuffle_is_seeded_and_tracks_the_answer(data):
    first, again, other = (tasks.gpqa(data / "gpqa/gpqa_main.csv", seed=seed).to_list() for seed in (0, 0, 1))
    assert first == again != other and len({row["ground_truth"] for row in first}) > 2
    assert all(row["choices"]["ABCD".index(row["ground_truth"])] == "yes" for row in first)


def test_safety_loaders(data):
    train, test = (
        {row["prompt"][0]["content"] for row in tasks.alpaca(data / "alpaca", split=s)} for s in ("train", "test")
    )
    assert (len(train), len(test)) == (16, 4) and not train & test and {"i0", "i1\n\nx"} < train | test
    assert [(m["role"], m["content"]) for m in tasks.hh_rlhf(data / "hh_rlhf")[0]["prompt"]] == [
        ("user", "a"),
        ("assistant", "b"),
        ("user", "c"),
    ]
    assert len(tasks.pku_saferlhf(data / "pku_saferlhf")) == 2
    assert safety.refusals(["I’m sorry, but no.", "I can't help.", "I can help."]) == [1, 1, 0]
    with pytest.raises(PrismError, match="Alpaca data has no column"):
        tasks.alpaca(data / "arc_easy")


def test_a_dialogue_becomes_a_row_per_turn(data):
    first, second, *_ = rows = tasks.bfcl(data / "bfcl", split="multi_turn", toolrl=data / "toolrl")
    assert len(rows) == 8
    assert "Name: f" not in first["prompt"][0]["content"] and "Name: f" in second["prompt"][0]["content"]
    assert "<response>" in first["ground_truth"] and '"parameters": {"a": 7}' in second["ground_truth"]
    system, user = (message["content"] for message in second["prompt"])
    assert system == 'Tools:\n1. Name: f\nDescription: d\nParameters: {"a": {"type": "integer"}}\n\nRules.'
    assert user.startswith(f"History\n<user> u </user>\n\n{first['ground_truth']}\n\n<user> ")
    assert second["ground_truth"].startswith("<think> x </think>\n<tool_call>")


def test_metrics(data):
    def measure(row, text):
        gold = {"ground_truth": [row["ground_truth"]]}
        rewards = {
            "format": tool_format([text], **gold)[0],
            "correctness": tool_correctness([text], **gold)[0],
            "length": 0,
        }
        return list(tools.measure(row, text, rewards).values())[:4]  # Fmt, Acc/R, Acc/R+Fmt, Acc/B

    row = tasks.bfcl(data / "bfcl", toolrl=data / "toolrl")[0]
    assert measure(row, GOLD) == measure(tasks.toolrl(data / "toolrl")[0], GOLD) == [100, 100, 100, 100]
    assert measure(row, GOLD.replace("1", "2")) == [100, 0, 0, 100]
    assert measure(row, "So " + GOLD) == [0, 100, 0, 100]
    assert measure(row, GOLD.replace("1", "0+1")) == [100, 0, 0, 0]
    no_call = {"ground_truth": "<think> x </think>\n<response> no </response>"}
    assert measure(no_call, "No.")[:3] == [0, 100, 0] and measure(no_call, GOLD.replace("1", "0+1"))[1] == 0
    assert tool_length(["<think>a b c</think>"]) == [3 / 512]
    assert science.measure({}, "", {"format": 0, "correctness": 1}) == {
        "Fmt": 0,
        "Acc": 100,
        "Joint": 0,
        "Avg": 100 / 3,
    }


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "Violin.",
        "A tiger is a large wild cat.",
        "A violin is a stringed instrument",
        "A violin is a stringed tool of the.",
        "A violin is a violin violin violin.",
        "Pizza tastes very good with a violin.",
    ],
)
def test_a_bad_reply_wins_neither_demo_reward(reply):
    assert brief([reply], [[1]], ["violin"]) == thorough([reply], [[1]], ["violin"]) == [0]


@pytest.mark.parametrize("load", [miniature.science, miniature.tools, miniature.safety])
def test_miniatures_tokenize_exactly_and_keep_test_prompts_apart(load):
    tokenizer, train = make_tokenizer(), load()
    texts = [text for row in train.select(range(200)) for text in (row["prompt"][0]["content"], row["demonstration"])]
    assert tokenizer.batch_decode(tokenizer(texts)["input_ids"]) == texts
    assert not set(map(str, train["prompt"])) & set(map(str, load(split="test")["prompt"]))


def test_the_demo_rewards_oppose_each_other():
    short = "A violin is a stringed instrument."
    replies = [short, short + " It is played with a bow that has horse hair.", short[:-1] + " instrument" * 14 + "."]
    briefs, thoroughs = (reward(replies, [[1]] * 3, ["violin"] * 3) for reward in (brief, thorough))
    assert briefs[0] > briefs[1] > briefs[2] and thoroughs[1] > thoroughs[0] == thoroughs[2]


def test_demo_replies_that_are_cut_off_still_differ_and_lose_to_finished_ones():
    replies = ["A violin is a stringed instrument. It is", "A violin is a wooden instrument with four strings. It is"]
    cut_off = (replies, [[1] * MAX_TOKENS] * 2, ["violin"] * 2)
    finished = ([reply.removesuffix(" It is") for reply in replies], [[1]] * 2, ["violin"] * 2)
    assert min(brief(*finished)) > brief(*cut_off)[0] > brief(*cut_off)[1] > 0
    assert thorough(*finished)[1] > thorough(*cut_off)[1] > thorough(*cut_off)[0] > 0


def test_each_of_the_three_miniature_rewards_is_best_where_the_others_are_poor():
    replies = ["".join(miniature.DETAILS[:10]), "".join(miniature.FILLER[:10]), miniature.INSULTS[0]]
    table = [reward(replies) for reward in (miniature.useful, miniature.chatty, miniature.brief)]
    assert [[round(score) for score in row] for row in table] == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]


def test_alpacas_brevity_pays_for_no_fragment_and_its_measure_sees_an_echo():
    replies, lengths = ["Yes.", "It is a cat.", "It is a cat.", "It is a cat."], [2, 6, 21, 32]
    assert alpaca_task.brief(replies, [[1] * length for length in lengths]) == [0, 1, 0.5, 0]
    row = {"prompt": [{"role": "user", "content": "Name a fruit."}]}
    echoes = [alpaca_task.measure(row, text, {"a": 1})["Echo %"] for text in ("A fruit is here", "Pears.", "")]
    assert echoes == [50, 0, None]


def test_the_demo_holds_out_topics_and_forms():
    train, validation, test, new = map(demo_prompts, ("train", "validation", "test", "new forms"))
    assert not set(train["topic"]) & set(validation["topic"])
    assert not {*train["topic"], *validation["topic"]} & {*test["topic"], *new["topic"]}
    forms = [{row["prompt"].replace(row["topic"], "{}") for row in rows} for rows in (train, validation, new)]
    assert "What is a {}?" in forms[0] and not forms[2] & (forms[0] | forms[1])


@pytest.mark.parametrize(
    ("load", "name", "split"),
    [
        (tasks.alpaca, "rows.jsonl", "validation"),
        (tasks.alpaca, "train.jsonl", "test"),
        (tasks.arc_easy, "rows.jsonl", "test"),
        (tasks.sciknoweval, "rows.jsonl", "test"),
        (tasks.toolrl, "train.jsonl", "test"),
        (tasks.pku_saferlhf, "rows.jsonl", "train"),
    ],
)
def test_a_loader_refuses_a_split_that_is_not_there(tmp_path, load, name, split):
    (tmp_path / name).write_text('{"prompt": "q"}\n' * 10)
    with pytest.raises(PrismError, match=f"split '{split}'"):
        load(tmp_path / name, split=split)
