"""System messages, parsed replies, functions as tools and asyncio, with a scripted model."""

import asyncio
import datetime
import enum
import functools
import json
import pickle
import threading
from typing import Annotated, Literal

import jsonschema
import msgspec
import numpy as np
import pydantic
import pytest

import inferry
from inferry.api.functions import FunctionTool
from tests.support import ENDLESS, HELLO, has_exited, tool
from tests.support.scripted_model import call, open_scripted


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with open_scripted(tmp_path_factory.mktemp("scripted")) as pair:
        yield pair


class Country(pydantic.BaseModel):
    code: str


class City(pydantic.BaseModel):
    name: str
    country: Country


class Unit(enum.Enum):
    CELSIUS = "C"
    FAHRENHEIT = "F"


def add(a: int, b: int = 1) -> int:
    """Adds two numbers."""
    return a + b


def results(run):
    return [message["content"] for message in run.messages if message["role"] == "tool"]


def test_system_is_the_first_message(scripted):
    model, script = scripted
    script.will_say("Aye.")
    spelled_out = [{"role": "system", "content": "Be a pirate."}, *HELLO]
    model.generate(spelled_out)
    model.generate("Hello there", system="Be a pirate.")
    model.submit(HELLO, system="Be a pirate.").result()
    assert len({prompt.text for prompt in script.prompts}) == 1
    assert model.tokenize(HELLO, system="Be a pirate.").tokens == script.prompts[0].tokens
    assert len(HELLO) == 1
    for prompt, options in [("Hi", {"raw": True}), ([5, 6], {}), ("Hi", {"suffix": "x"})]:
        with pytest.raises(inferry.InvalidRequestError, match="system"):
            model.generate(prompt, system="Be a pirate.", **options)
    with pytest.raises(inferry.InvalidRequestError, match="system"):
        model.generate("Hi", system=3)


def test_parsed_is_an_instance_on_every_route(scripted):
    model, script = scripted
    script.will_say('{"name": "Köln", "country": {"code": "DE"}}')
    expected = City(name="Köln", country=Country(code="DE"))
    reply = model.generate("A city", json_schema=City, n=2)
    assert [reply.parsed, reply.choices[1].parsed] == [expected] * 2
    assert model.generate(["A", "B"], json_schema=City)[1].parsed == expected
    assert list(model.submit("A", json_schema=City))[-1].result.parsed == expected
    assert model.generate("A", json_schema=City.model_json_schema()).parsed == expected.model_dump()
    assert not hasattr(model.generate("A"), "parsed")
    # It is still the record that it was.
    assert msgspec.json.decode(msgspec.json.encode(reply), type=inferry.Generation) == reply
    assert pickle.loads(pickle.dumps(reply)) == reply

    cut = model.generate("A", json_schema=City, max_tokens=4)
    with pytest.raises(inferry.InvalidRequestError, match="raise max_tokens"):
        cut.parsed  # noqa: B018
    script.will_say(call("add", a=1))
    assert model.generate("A", json_schema=City, tools=[add]).parsed is None


def test_another_type_is_refused_with_a_way_that_works(scripted):
    model, script = scripted
    for kind in (list[Country], datetime.date, Country | None):
        with pytest.raises(inferry.InvalidRequestError, match=r"a pydantic class .*RootModel"):
            model.generate("A", json_schema=kind)
    script.will_say('[{"code": "DE"}]')
    reply = model.generate("A", json_schema=pydantic.RootModel[list[Country]])
    assert reply.parsed.root == [Country(code="DE")]


@pytest.mark.parametrize(("begun", "rest"), [('{"code": "D', 'E"}'), ("Here:", '{"code": "DE"}')])
def test_parsed_includes_what_the_caller_began(scripted, begun, rest):
    model, script = scripted
    script.will_say(rest)
    messages = [*HELLO, {"role": "assistant", "content": begun}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    assert model.generate(messages, json_schema=Country, **options).parsed == Country(code="DE")


def test_a_class_is_closed_to_extra_keys_unless_it_allows_them(scripted):
    class Open(pydantic.BaseModel, extra="allow"):
        counts: dict[str, int]

    model, script = scripted
    for wish in ('{"code": "DE", "extra": 1}}', '{"code": "DE"}, "extra": 1}'):
        script.will_say(wish := '{"name": "Köln", "country": ' + wish)
        assert model.generate("A", json_schema=City.model_json_schema()).text == wish
        text = model.generate("A", json_schema=City, max_tokens=200).text
        assert json.loads(text) == {"name": "Köln", "country": {"code": "DE"}}
    script.will_say('{"counts": {"a": 1}, "extra": 2}')
    assert model.generate("A", json_schema=Open).parsed == Open(counts={"a": 1}, extra=2)


def test_a_functions_schema():
    def forecast(
        user,
        city: "City",
        days: Annotated[int, pydantic.Field(ge=1)] = 3,
        *others,
        json: Literal["a", "b"] = pydantic.Field("a", description="A format."),
        unit: Unit = Unit.CELSIUS,
        key="",
        **more,
    ):
        """Gives the forecast.

        Args:
            days: How far ahead
                to look.

        Returns:
            Some text.
        """

    function = FunctionTool(functools.partial(forecast, "me", key="secret")).definition["function"]
    assert (function["name"], function["description"]) == ("forecast", "Gives the forecast.")
    schema = function["parameters"]
    assert list(schema["properties"]) == ["city", "days", "json", "unit"]
    assert schema["properties"]["days"] == {
        "type": "integer",
        "minimum": 1,
        "default": 3,
        "description": "How far ahead\nto look.",
    }
    assert schema["properties"]["json"]["description"] == "A format."
    assert schema["properties"]["unit"]["enum"] == ["C", "F"]
    assert "$ref" not in json.dumps(schema)
    city = {"name": "Köln", "country": {"code": "DE"}}
    fits = jsonschema.Draft202012Validator(schema).is_valid
    assert fits({"city": city})
    assert not any(map(fits, [{}, {"city": city, "key": "x"}, {"city": city | {"extra": 1}}]))


@pytest.mark.parametrize(
    "docstring",
    ["Adds.\n\n:param a: The first.", "Adds.\n\nParameters\n----------\na : int\n    The first."],
)
def test_other_styles_of_docstring(docstring):
    def function(a: int): ...

    function.__doc__ = docstring
    described = FunctionTool(function).definition["function"]
    assert described["description"] == "Adds."
    assert described["parameters"]["properties"]["a"]["description"] == "The first."


class Tree(pydantic.BaseModel):
    children: list["Tree"]


def test_a_class_that_contains_itself():
    def climb(tree: Tree): ...

    schema = FunctionTool(climb).definition["function"]["parameters"]
    fits = jsonschema.Draft202012Validator(schema).is_valid
    assert fits({"tree": {"children": [{"children": [{"children": []}]}]}})
    assert not fits({"tree": {"children": [{"children": [1]}]}})


def test_generate_offers_functions_and_runs_none(scripted):
    model, script = scripted
    script.will_say(call("add", a=2))
    reply = model.generate("Sum", tools=[add, tool("other", {})])
    assert [(each.name, each.arguments) for each in reply.tool_calls] == [("add", '{"a": 2}')]
    assert "Adds two numbers." in script.prompts[0].text
    assert '"other"' in script.prompts[0].text


@pytest.mark.parametrize("is_async", [False, True])
def test_the_loop_runs_calls_until_the_model_answers(scripted, is_async, caplog):
    model, script = scripted
    unset = object()
    threads = []

    def weather(day: datetime.date, /, unit: Unit, marker=unset):
        threads.append(threading.current_thread())
        return {"day": day, "unit": unit.name, "unset": marker is unset, "high": np.int64(21)}

    async def locate(city: City):
        await asyncio.sleep(0)
        return city.country

    def broken():
        raise OSError("no network")

    script.will_say(
        call("weather", day="2026-01-02", unit="F")
        + call("locate", city={"name": "Köln", "country": {"code": "DE"}}),
        call("add", a="two") + call("add", a=1, c=2) + call("absent") + call("broken"),
        '{"code": "DE"}',
    )
    seen = []
    arguments = (HELLO, [weather, locate, add, broken])
    options = {"system": "Be brief.", "on_message": seen.append}
    if is_async:
        run = asyncio.run(model.run_tools_async(*arguments, **options))
    else:
        run = model.run_tools(*arguments, **options)
    assert (run.text, len(run.replies), run.out_of_rounds) == ('{"code": "DE"}', 3, False)
    assert run.messages == [*HELLO, *seen]
    assert len(HELLO) == 1
    assert results(run) == [
        '{"day":"2026-01-02","unit":"FAHRENHEIT","unset":true,"high":21}',
        '{"code":"DE"}',
        "Error: a: Input should be a valid integer, unable to parse string as an integer",
        "Error: c: Extra inputs are not permitted",
        "Error: there is no tool named absent; the tools are weather, locate, add, broken",
        "Error: OSError: no network",
    ]
    last_prompt = script.prompts[-1].text
    assert all(result in last_prompt for result in results(run))
    assert last_prompt.count("Be brief.") == 1
    assert (threads[0] is threading.current_thread()) != is_async
    assert "no network" in caplog.text


def test_the_loop_is_bounded(scripted):
    model, script = scripted
    script.will_say(call("add", a=1))
    run = model.run_tools("Count", [add], max_rounds=2)
    assert (results(run), run.out_of_rounds) == (["2", "2"], True)
    assert ["Adds two" in prompt.text for prompt in script.prompts] == [True, True, False]
    assert "tool_calls" not in run.messages[-1]
    assert "No more tools" in script.prompts[-1].text
    assert [message["role"] for message in run.messages].count("user") == 1


def test_only_the_first_call_is_forced_and_a_cut_call_is_not_run(scripted):
    model, script = scripted
    script.will_say(call("add", a=1), '{"code": "2"}')
    run = model.run_tools("Sum", [add], tool_choice="required", json_schema=Country)
    assert (results(run), run.parsed) == (["2"], Country(code="2"))
    length = len(run.replies[0].tokens)
    script.will_say(call("add", a=1))
    cut = model.run_tools("Sum", [add], max_tokens=length - 4)
    assert cut.replies[0].tool_calls
    assert cut.messages[1:] == [{"role": "assistant", "content": ""}]


def test_what_cannot_be_a_tool_is_refused_by_name(scripted):
    def takes_a_thread(thread: threading.Thread): ...
    def misspelled(a: "Absent"): ...  # noqa: F821

    model, _ = scripted
    for tools, options, words in [
        ([lambda: 1], {}, "needs a name"),
        ([takes_a_thread], {}, "takes_a_thread cannot be a tool.*Thread"),
        ([misspelled], {}, "Absent"),
        ([tool("f", {})], {}, "list of functions"),
        (add, {}, "tools must be a list"),
        ([add, add], {}, "same name"),
        ([add], {"n": 2}, "n must be 1"),
        ([add], {"max_rounds": 0}, "max_rounds"),
    ]:
        with pytest.raises(inferry.InvalidRequestError, match=words):
            model.run_tools("Hi", tools, **options)


async def waits_for_the_job(job):
    async for _ in job:
        pass


async def waits_in_its_body(job):
    async for _ in job:
        await asyncio.Event().wait()


async def reads_through_a_generator(job):
    async def events():
        async for event in job:
            yield event

    await waits_in_its_body(events())


async def first_token(job):
    async for _ in job:
        break


@pytest.mark.parametrize("read", [waits_for_the_job, waits_in_its_body, reads_through_a_generator])
def test_cancelling_an_async_for_cancels_its_job(scripted, read):
    job = scripted[0].submit(HELLO, **ENDLESS)

    async def main():
        await first_token(job)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(read(job), 0.05)

    asyncio.run(main())
    assert job.state == "cancelled"


def test_a_timeout_cancels_the_job_and_a_break_does_not(scripted):
    async def breaks_and_then_times_out(job):
        async with asyncio.timeout(None) as timeout:
            await first_token(job)
            timeout.reschedule(0)
            await asyncio.Event().wait()

    async def main():
        async with scripted[0].submit(HELLO, **ENDLESS) as job:
            with pytest.raises(TimeoutError):
                await breaks_and_then_times_out(job)
            await asyncio.sleep(0.01)
            assert not job.done()
        assert job.state == "cancelled"

        job = scripted[0].submit(HELLO, **ENDLESS)
        await first_token(job)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await waits_in_its_body(job)
        await asyncio.sleep(0)
        assert job.state == "cancelled"

    asyncio.run(main())


def test_async_with_ends_a_sessions_jobs_and_workers(tiny):
    async def main():
        async with inferry.Session() as session:
            job = session.text(tiny, threads=1).submit(HELLO, **ENDLESS)
            await first_token(job)
            pid = session.status().workers[0].pid
        assert job.state == "cancelled"
        assert has_exited(pid)

    asyncio.run(main())
