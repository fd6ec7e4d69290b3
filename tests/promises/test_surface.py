"""The first promise: a program that was written against a release keeps working."""

import json
import os

import pytest

from tests.promises.command_surface import COMMAND, command_surface
from tests.promises.http_surface import http_surface
from tests.promises.python_surface import python_surface
from tests.promises.releases import RELEASES
from tests.promises.surface import broken_promises, read_surface
from tests.support.server import inferry, serve

KEY = "a-key-from-the-environment"
# Released traits that described a wrong result, and have been corrected.
CORRECTED = {
    ("inferry.Limits tools", "default 128"),  # It refused agents' requests, and has been raised.
    ("POST /v1/batches completion_window", 'may be "24h"'),  # It may, among other times.
    # Unset, it is the model's own default. Skipping them always lost a DocTags model's markup.
    ("POST /v1/chat/completions skip_special_tokens", "default true"),
    ("POST /v1/completions skip_special_tokens", "default true"),
    ("POST /v1/responses skip_special_tokens", "default true"),
    # These are now null by default, and a request without them is answered as before.
    ("POST /v1/responses reasoning summary", 'default "auto"'),
    ("POST /v1/responses reasoning generate_summary", 'default "auto"'),
}


def environment(**variables):
    return os.environ | {name: str(value) for name, value in variables.items()}


@pytest.fixture(scope="module")
def server():
    """It loads no model. Its key comes from the environment alone."""
    with serve(command=COMMAND, env=environment(INFERRY_API_KEY=KEY, HF_HUB_OFFLINE=1)) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


def assert_kept(path, current):
    released = {
        key: [trait for trait in traits if (key, trait) not in CORRECTED]
        for key, traits in read_surface(path).items()
    }
    broken = broken_promises(released, current)
    assert not broken, "\n".join(broken)


def test_a_release_is_recorded():
    assert RELEASES


def test_python_names_keep_their_arguments_and_fields(release):
    assert_kept(release / "python.json", python_surface())


def test_commands_keep_their_flags(release):
    assert_kept(release / "commands.json", command_surface())


def test_routes_keep_their_fields_and_metrics_their_names(release, server):
    assert_kept(release / "http.json", http_surface(server))


def test_every_route_is_really_served(release, server):
    """The OpenAPI document could list a route that the router has lost."""
    for key, traits in read_surface(release / "http.json").items():
        if "route" in traits:
            method, path = key.split()
            response = server.http.request(method, path.replace("{}", "unknown"))
            if response.is_error:
                code = response.json()["error"]["code"]
                assert code not in ("route_not_found", "method_not_allowed"), key


def test_the_server_and_its_clients_read_their_variables(server):
    assert server.http.get("/v1/system", headers={"Authorization": "Bearer x"}).status_code == 401
    variables = environment(INFERRY_URL=server.url, INFERRY_API_KEY=KEY)
    done = inferry("ps", "--json", command=COMMAND, env=variables)
    assert json.loads(done.stdout)["server"]["pid"] == server.process.pid


def test_variables_choose_the_kernels_and_the_folders(tmp_path):
    variables = environment(
        INFERRY_ISA="portable", INFERRY_CACHE=tmp_path / "packed", HF_HOME=tmp_path / "home"
    )
    del variables["HF_HUB_CACHE"]  # The tests' own, which would win.
    report = json.loads(inferry("doctor", "--json", command=COMMAND, env=variables).stdout)
    assert report["instruction_set"] == "portable"
    assert report["cache_folder"] == str(tmp_path / "packed")
    assert report["hub_folder"] == str(tmp_path / "home" / "hub")


RELEASED = {"f": ["callable"], "f a": ["position 1", "required"], "f b": ["default 1"]}


@pytest.mark.parametrize(
    ("changes", "broken"),
    [
        ({"f c": ["default 2"], "g": ["callable"], "g a": ["required"]}, []),
        ({"f a": ["position 1", "keyword", "default 0"]}, []),
        ({"f b": None}, ["f b is gone"]),
        ({"f b": ["default 2"]}, ["f b had the trait 'default 1', and now has ['default 2']"]),
        ({"f c": ["required"]}, ["f c is now required"]),
    ],
)
def test_only_changes_that_could_break_a_caller_count(changes, broken):
    current = {key: traits for key, traits in (RELEASED | changes).items() if traits is not None}
    assert broken_promises(RELEASED, current) == broken
