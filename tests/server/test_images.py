"""Images and documents over HTTP."""

import base64
import contextlib
import gzip
import os
import textwrap
import time

import pytest

from tests.support import data_uri, eventually, image_part, noise, pages, saved
from tests.support.scripted import ScriptedServer
from tests.support.server import inferry, serve

IMAGE = saved(noise(80, 50))


@pytest.fixture(scope="module")
def hosts():
    """One host that the server may fetch from, and one that it may not."""
    picture = {"/a.png": lambda handler: handler.reply(200, IMAGE)}
    with ScriptedServer(files=picture) as allowed, ScriptedServer(files=picture) as other:
        allowed.files["/here"] = lambda handler: handler.reply(302, Location="/a.png")
        allowed.files["/away"] = lambda handler: handler.reply(
            302, Location=f"http://{other.address}/a.png"
        )
        yield allowed.address, other.address


@pytest.fixture(scope="module")
def vision(tiny, seeing, hosts):
    with serve(
        "-m", f"blind={tiny}", "-m", f"seeing={seeing}", "--allow-image-host", hosts[0]
    ) as server:
        yield server


def ask(server, *parts, **body):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]
    return server.post(
        "/v1/chat/completions",
        messages=messages,
        max_tokens=5,
        temperature=0,
        logprobs=True,
        **body,
    )


def linking(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_every_spelling_of_an_image_gives_one_answer(vision, hosts, seeing, tmp_path):
    expected = ask(vision, image_part(IMAGE)).json()
    assert expected["model"] == "seeing"
    encoded = base64.b64encode(IMAGE).decode()
    for url in (
        "data:image/jpeg;base64," + "\r\n".join(textwrap.wrap(encoded, 76)),
        "DATA:;base64," + base64.urlsafe_b64encode(IMAGE).decode().rstrip("="),
        f"http://{hosts[0]}/here",
    ):
        assert ask(vision, linking(url)).json()["choices"] == expected["choices"]
    assert ask(vision, image_part(saved(noise(80, 50, 1)))).json()["choices"] != expected["choices"]
    assert ask(vision, image_part(IMAGE, detail="low")).json()["usage"]["prompt_tokens"] < 50
    (tmp_path / "a.png").write_bytes(IMAGE)
    done = inferry("run", "-m", seeing, "--image", tmp_path / "a.png", "--max-tokens", 5, "What?")
    assert done.stdout == expected["choices"][0]["message"]["content"] + "\n"


def test_no_path_is_read_and_no_other_host_is_fetched(vision, server, hosts, tmp_path):
    (path := tmp_path / "a.png").write_bytes(IMAGE)
    for url in (str(path), path.as_uri(), f"http://{hosts[1]}/a.png", f"http://{hosts[0]}/away"):
        response = ask(vision, linking(url))
        assert (response.status_code, "--allow-image-host" in response.text) == (400, True)
    assert ask(vision, {"type": "image", "image": str(path)}).status_code == 400
    assert "--allow-image-host" in ask(server, linking(f"http://{hosts[0]}/a.png")).text


def endless(head, piece, pause=0):
    """A host's answer that goes on until its client leaves."""

    def answer(handler):
        with contextlib.suppress(ConnectionError):
            handler.wfile.write(head)
            while True:
                handler.wfile.write(piece)
                time.sleep(pause)

    return answer


def redirect(location):
    return lambda handler: handler.reply(302, Location=location)


def echo_credentials(handler):
    handler.reply(401 if "Authorization" in handler.headers else 200, IMAGE)


@pytest.fixture(scope="module")
def unruly_host():
    files = {
        "/0": lambda handler: handler.reply(200, IMAGE),
        **{f"/{hops}": redirect(f"/{hops - 1}") for hops in range(1, 7)},
        "/caf%C3%A9%20noir.png?a=%20b": lambda handler: handler.reply(200, IMAGE),
        "/credentials": echo_credentials,
        "/missing": lambda handler: handler.reply(404),
        "/to-a-file": redirect("file://localhost/a.png"),
        "/long-redirect": endless(b"HTTP/1.0 302 Found\r\nLocation: /0\r\n\r\n", bytes(4096)),
        "/endless": endless(b"HTTP/1.0 200 OK\r\n\r\n", bytes(4096)),
        "/half-the-limit": lambda handler: handler.reply(200, IMAGE.ljust(60_000, b"\0")),
        "/zipped": lambda handler: handler.reply(
            200, gzip.compress(IMAGE), Content_Encoding="gzip"
        ),
        "/torn": lambda handler: handler.reply(200, IMAGE[:99], Content_Length=len(IMAGE)),
        "/slow-body": endless(b"HTTP/1.0 200 OK\r\n\r\n", b"a", pause=0.1),
        "/slow-headers": endless(b"HTTP/1.0 200 OK\r\nServer: ", b"a", pause=0.1),
    }
    with ScriptedServer(files=files) as host:
        yield host.address


@pytest.fixture(scope="module")
def strict(seeing, unruly_host):
    """A server with small limits, whose environment names a proxy that has no images."""
    limits = ["--limit", "body_bytes=100000", "--limit", "client_seconds=3", "--limit", "images=2"]
    with ScriptedServer() as proxy:
        variables = os.environ | {"http_proxy": f"http://{proxy.address}", "no_proxy": ""}
        flags = ["-m", seeing, "--allow-image-host", unruly_host, *limits]
        with serve(*flags, env=variables) as server:
            yield server


@pytest.mark.parametrize(
    "url",
    [
        "http://{host}/5",
        "http://{host}/long-redirect",
        "http://{host}/half-the-limit",
        "HTTP://{host}/café noir.png?a=%20b#c",
        "http://user:secret@{host}/credentials",
    ],
)
def test_a_link_within_the_limits_is_fetched(strict, unruly_host, url):
    expected = ask(strict, image_part(IMAGE)).json()["choices"]
    assert ask(strict, linking(url.format(host=unruly_host))).json()["choices"] == expected


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["/6"], "it redirects more than 5 times"),
        (["/missing"], "its server answers 404"),
        (["/to-a-file"], "allows only http and https"),
        (["/endless"], "the limit body_bytes is 100,000"),
        (["/half-the-limit"] * 2, "cannot fetch messages[0].content[1]: what was fetched has"),
        (["/0"] * 3, "the limit images is 2"),
        (["/zipped"], "messages[0].content[0] is an archive"),
        (["/torn"], "cannot fetch messages[0].content[0]"),
        (["/slow-body"], "it is too slow, and the limit client_seconds is 3"),
        (["/slow-headers"], "it is too slow, and the limit client_seconds is 3"),
        (["/0\r\nCookie: a"], "cannot fetch messages[0].content[0]"),
    ],
)
def test_a_link_past_a_limit_is_refused_with_the_cause(strict, unruly_host, paths, cause):
    response = ask(strict, *(linking(f"http://{unruly_host}{path}") for path in paths))
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    eventually(lambda: strict.get("/v1/system")["budget"]["request_bytes"] == 0)


def test_an_allowed_name_in_another_part_of_a_url_allows_nothing(vision, hosts):
    allowed, other = hosts
    for url in (f"http://{allowed}@{other}/a.png", f"http://{other}/a.png#@{allowed}"):
        assert f"{other} is not in --allow-image-host" in ask(vision, linking(url)).text


@pytest.mark.parametrize(
    "part", [image_part(b"words"), image_part(IMAGE[:300]), linking("data:;base64,*")]
)
def test_a_bad_image_is_a_400_that_names_its_place(vision, part):
    response = ask(vision, part, stream=True)
    assert (response.status_code, "messages[0].content[0]" in response.text) == (400, True)


def test_ocr(vision):
    document = data_uri(pages.make_pdf(pages.prose, pages.blank, pages.table)[0])
    from_layer = vision.post("/v1/ocr", document=document, pages="3").json()["pages"][0]
    assert (from_layer["tokens"], from_layer["blocks"][2]["table"]["rows"]) == (0, pages.CELLS)
    options = {"pages": "2-", "max_tokens": 6, "text_layer": "never"}
    reply = vision.post("/v1/ocr", document=document, **options).json()
    assert [(page["number"], page["tokens"], len(page["blocks"])) for page in reply["pages"]] == [
        (2, 0, 0),
        (3, 6, 1),
    ]
    assert "page 3 is flagged: cut" in reply["markdown"]
    for body in (
        {"document": "/etc/hosts"},
        {"document": data_uri(b"%PDF-1.4")},
        {"pages": [9]},
        {"model": "blind", "text_layer": "never"},
        {"profile": "./a.toml"},
    ):
        assert vision.post("/v1/ocr", **{"document": document} | body).status_code == 400


@pytest.mark.parametrize("how", ["cancel", "leave"])
def test_ocr_is_a_job_that_can_be_stopped(vision, how):
    document = data_uri(pages.make_pdf(*[pages.prose] * 400)[0])
    with vision.send("/v1/ocr", "book", document=document, text_layer="never") as connection:
        eventually(lambda: len(vision.get("/v1/jobs")["data"]) > 1)
        if how == "cancel":
            assert vision.post("/v1/jobs/book/cancel").status_code == 200
            assert b" 409 " in connection.recv(20)
    eventually(lambda: not vision.get("/v1/jobs")["data"], 10)
    eventually(lambda: vision.get("/v1/system")["budget"]["request_bytes"] == 0)
