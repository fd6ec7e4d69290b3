"""The batch client, against a server that fails, stalls and loops on purpose."""

import asyncio
import io
import itertools
import json
import random
import re
import threading

import pytest
from PIL import Image, JpegImagePlugin

from inferry import InvalidRequestError
from inferry.batch import Client, Item, Settings, Trace
from inferry.batch.pictures import fitted_size
from inferry.chat.loop_guard import ends_in_loop
from inferry.targets import gbnf
from tests.support import PROSE, noise, saved
from tests.support.scripted import ScriptedServer, in_turn
from tests.support.server import serve

IMAGE = noise(60, 40)
ITEM = Item(IMAGE)


def fine(handler):
    handler.say("All is well.")


def loop(handler):
    handler.say(itertools.cycle(["It goes ", "round. "]), pause=0.001)


def failing(status, **headers):
    return lambda handler: handler.fail(status, **headers)


def run(*steps, item=ITEM, maker="scripted", **settings):
    with ScriptedServer(in_turn(*steps), maker) as server:
        (result,) = Client(server.url, **{"retry_wait": 0} | settings).run([item])
    return result, server.asked


def ladder(asked):
    return [(each.body["temperature"], each.body["top_p"]) for each in asked]


def test_defaults_and_the_result():
    result, (asked,) = run(fine, item=Item(IMAGE, metadata={"id": 7}))
    assert (result.text, result.token_count, result.finish_reason) == ("All is well.", 4, "stop")
    assert (result.tries, result.error, result.metadata) == (1, None, {"id": 7})
    assert result.mean_token_probability == pytest.approx(0.9)
    body = asked.body
    assert (body["model"], body["max_tokens"], body["logprobs"], *ladder([asked])) == (
        "scripted",
        2048,
        True,
        (0, 0.1),
    )
    assert (asked.image.format, asked.image.size) == ("JPEG", (280, 196))
    assert JpegImagePlugin.get_sampling(asked.image) == 0
    assert asked.image.quantization[0][0] == round(16 * (200 - 2 * 92) / 100)

    result, (asked,) = run(
        fine, item=Item(IMAGE, "Mine", "table", 5, logprobs=False), image_format="png"
    )
    assert (asked.prompt, asked.body["max_tokens"], asked.image.format) == ("Mine", 5, "PNG")
    assert (result.logprobs, result.mean_token_probability) == (None, None)


def test_sizes_are_on_the_grid_and_within_the_area():
    rng = random.Random(0)
    extremes = [(1, 1), (2000, 5), (1, 90000), (60000, 1), (9000, 9000)]
    for size in extremes + [(rng.randint(1, 6000), rng.randint(1, 6000)) for _ in range(2000)]:
        width, height = fitted_size(size, Settings())
        assert width % 28 == height % 28 == 0
        assert 50_176 <= width * height <= 6_291_456
        assert min(size) < 500 or width / height == pytest.approx(size[0] / size[1], rel=0.06)
    assert fitted_size((840, 1120), Settings()) == (840, 1120)


def test_the_ladder_after_errors_stalls_and_loops():
    steps = (
        failing(500),
        lambda handler: handler.stall(),
        loop,
        lambda handler: handler.say("Cu", None),
        loop,
        fine,
    )
    result, asked = run(*steps, retries=5, timeout=1)
    assert (result.text, result.tries, result.error) == ("All is well.", 6, None)
    assert ladder(asked) == [
        (0, 0.1),
        (0.2, 0.1),
        (0.4, 0.1),
        (0.6, 0.95),
        (0.8, 0.95),
        (0.8, 0.95),
    ]


def test_waits_grow_unless_the_server_says_how_long(monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    result, _ = run(
        failing(502), failing(429, Retry_After=7), failing(500), failing(503), retry_wait=1.5
    )
    assert [each for each in waits if each] == [1.5, 7, 4.5]
    assert (result.tries, result.finish_reason, result.error.status) == (4, "error", 503)
    assert "scripted 503" in result.error.message
    assert result.error.cause is not None


@pytest.mark.parametrize("status", [400, 401, 404, 413, 422])
def test_a_refusal_is_not_tried_again(status):
    result, asked = run(failing(status))
    assert (len(asked), result.error.status) == (1, status)


def test_a_loop_that_persists_is_stopped_early_and_never_clean():
    result, asked = run(*[loop] * 4)
    assert (result.finish_reason, len(asked)) == ("loop", 4)
    assert len(result.text) < 450


def test_the_usual_rules_loops_of_words_are_all_caught():
    rng = random.Random(0)
    for _ in range(300):
        length, start = rng.randint(2, 250), rng.randrange(9000)
        unit = re.sub(r"[|<>\t]", " ", PROSE[start : start + length - 1]) + "a"
        text = (
            PROSE[:99]
            + unit * (int(4 * (1 + 3 / length)) + 1)
            + PROSE[500 : 500 + rng.choice([0, 50])]
        )
        assert ends_in_loop(text, cut=False)
    for text in (
        "Index" + "." * 40,
        "One" + " ." * 40,
        "| 0 | 0 |\n" * 30,
        "<ecel>" * 60,
        "Account " + "X" * 20,
        "<td>no</td>" * 40,
    ):
        assert not ends_in_loop(text, cut=False)
        assert not ends_in_loop(text, cut=True)


@pytest.mark.parametrize(
    ("maker", "field", "value"),
    [
        ("vllm", "structured_outputs", {"regex": r"\d+"}),
        ("llamacpp", "grammar", "root ::= ([0-9]){1,}"),
    ],
)
def test_a_regex_goes_in_the_servers_own_field_and_is_checked(maker, field, value):
    result, asked = run(
        fine, lambda handler: handler.say("42"), item=Item(IMAGE, regex=r"\d+"), maker=maker
    )
    assert (result.text, result.tries, asked[0].body[field]) == ("42", 2, value)


def test_gbnf_means_what_the_regex_means(session, tiny):
    for pattern in (r"^(ab|c\.)?[^\x01-z]{2,3}-\w\s\"é$", r"(?:x|)[+-]y{0,3}?"):
        reply = session.text(tiny).generate(
            [5], grammar=gbnf.from_regex(pattern), n=16, temperature=2, seed=0
        )
        assert all(re.fullmatch(pattern, choice.text) for choice in reply.choices)
    assert gbnf.from_regex(r"(a)\1") is None


def test_a_schema_that_the_server_ignores_is_an_error():
    result, asked = run(
        *[lambda handler: handler.say("[1]")] * 4, item=Item(IMAGE, json_schema={"type": "object"})
    )
    assert (result.error.code, result.text) == ("constraint_violated", "[1]")
    assert asked[0].body["response_format"]["json_schema"]["schema"] == {"type": "object"}


def test_a_list_of_equal_answers_is_no_loop():
    text = json.dumps([{"answer": "unchecked"}] * 20)
    result, _ = run(
        lambda handler: handler.say(text), item=Item(IMAGE, json_schema={"type": "array"})
    )
    assert (result.text, result.finish_reason) == (text, "stop")


def test_many_questions_about_one_lazy_image():
    image = Image.open(io.BytesIO(saved(noise(900, 900))))
    with ScriptedServer(fine) as server:
        assert [each.error for each in Client(server.url).run([Item(image)] * 4)] == [None] * 4


def test_a_server_that_cannot_stream():
    reply = {
        "choices": [{"message": {"content": "Whole"}, "finish_reason": "length"}],
        "usage": {"completion_tokens": 9},
    }
    result, _ = run(lambda handler: handler.reply(200, reply))
    assert (result.text, result.token_count, result.finish_reason) == ("Whole", 9, "length")


def test_order_failures_and_the_bound_on_requests():
    lock, counts = threading.Lock(), {"now": 0, "most": 0}

    def script(handler):
        with lock:
            counts["now"] += 1
            counts["most"] = max(counts.values())
        threading.Event().wait(random.uniform(0.02, 0.1))
        with lock:
            counts["now"] -= 1
        handler.fail(400) if handler.asked.prompt == "7" else handler.say(handler.asked.prompt)

    items = [Item(b"damaged" if n == 3 else IMAGE, str(n), metadata=n) for n in range(40)]
    with ScriptedServer(script) as server, Trace() as trace:
        client = Client(server.url, concurrency=5)
        results = client.run(items)
        assert client.run([]) == []
        with pytest.raises(InvalidRequestError, match="page, layout, block, table"):
            client.run([ITEM, Item(IMAGE, prompt_type="poem")])
    assert [result.metadata for result in results] == list(range(40))
    assert [result.text for result in results] == ["" if n in (3, 7) else str(n) for n in range(40)]
    assert (len(server.asked), 1 < counts["most"] <= 5) == (39, True)
    paths = {each.path for each in trace.spans}
    assert paths >= {("batch", "item", name) for name in ("scale", "encode", "request", "parse")}
    assert re.search(r"\n    request +39 ", trace.summary())


def test_our_own_queue_causes_no_timeout():
    one_at_a_time = threading.Lock()

    def script(handler):
        with one_at_a_time:
            handler.say("Slowly, slowly.", pause=0.1)

    with ScriptedServer(script) as server:  # The last waits 3.5 s for its turn.
        results = Client(server.url, timeout=2, retries=0).run([ITEM] * 8)
    assert [result.error for result in results] == [None] * 8


def test_a_local_session_and_our_server_agree(session, seeing, tiny):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    items = [
        Item(IMAGE, max_tokens=4),
        Item(IMAGE, regex=r"\d{3}"),
        Item(IMAGE, json_schema=schema),
    ]
    with Trace() as trace:
        local = Client(session, seeing).run(items)
    assert "encode" not in {each.name for each in trace.spans}
    with serve("-m", tiny, "-m", seeing, key="secret") as server:
        assert Client(server.url, api_key="secret", image_format="png").run(items) == local
    assert [result.error for result in local] == [None] * 3
    assert set(json.loads(local[2].text)) == {"a"}
