"""Ollama's templates, translated. The texts are those of Go's text/template, run as Ollama does."""

import pytest

from inferry.chat.template import ChatTemplate, TemplateRefusalError
from inferry.checkpoints.stores.go_template import GoTemplateError, to_jinja

CHAT = ["system S", "user U1", "user U2", "assistant A", "user {{ U3 }}"]
CASES = [
    (
        "{{ if ne .System `` }}<s>{{ .System }}</s>{{ end }}[{{ .Prompt }}] {{ .Response }};\n",
        "<s>S</s>[U1\n\nU2] A;\n[{{ U3 }}] ",
    ),
    ("Q: {{ .Prompt }}\nA:", "Q: U1\n\nU2\nA:AQ: {{ U3 }}\nA:"),
    ("{{ .Prompt }}{{ if .Response }}>{{ .Response }}{{ end }}.", "U1\n\nU2>A.{{ U3 }}"),
    (
        """{{- range $i, $_ := .Messages }}
        {{- $last := eq (len (slice $.Messages $i)) 1 }}
        {{- if or (eq .Role "user") (eq .Role "system") }}<u>{{ .Content }}
        {{- if $last }}<m>{{ end }}
        {{- else if eq .Role "assistant" "model" }}<m>{{ .Content }}{{ if not $last }}.{{ end }}
        {{- else }}{{ range .ToolCalls }}{{ json .Function }}{{ end }}
        {{- end }}
        {{- end }}""",
        "<u>S<u>U1\n\nU2<m>A.<u>{{ U3 }}<m>",
    ),
    (
        """{{- /* A comment }} */ -}} {{ $system := "" }}{{ $at := -1 }}
        {{- range $index, $each := .Messages }}
        {{- if ne $each.Role "system" }}{{ $at = $index }}{{ continue }}{{ end }}
        {{- $system = printf "%s<%v>\\n" $system .Content }}
        {{- end }}{{ $system }}{{ (index .Messages $at).Content }}{{ .Messages | len }}""",
        "<S>\n{{ U3 }}4",
    ),
    (
        '{% {{ with .System }}{{ . }}{{ else }}none{{ end }} é😀\\n {{ `"}}` }} #}\n'
        "{{ if and .Tools (gt (len .Messages) 0) }}{{ toTypeScriptType .Tools }}{{ end }}"
        "{{ if and $.IsThinkSet (not $.Think) }}/no_think{{ end }}",
        '{% S é😀\\n "}} #}\n/no_think',
    ),
]


def render(source):
    messages = [dict(zip(("role", "content"), each.split(" ", 1), strict=True)) for each in CHAT]
    return ChatTemplate(to_jinja(source), {}, "m").render(messages, {"enable_thinking": False})


@pytest.mark.parametrize(("source", "expected"), CASES, ids=range(len(CASES)))
def test_a_translated_template_writes_what_ollama_does(source, expected):
    assert render(source) == expected


@pytest.mark.parametrize("source", ["", "{{ .Prompt }}", "{{.Prompt}}\n"])
def test_the_prompt_alone_is_no_template(source):
    assert to_jinja(source) is None


@pytest.mark.parametrize(
    "source",
    [
        "{{ .Prompt",
        "{{ if .System }}",
        "{{ end }}",
        "{{ $never }}",
        "{{ (len .Prompt }}",
        "{{ .Prompt] }}",
        "{{ if true }}" * 50,
        "{{ " + "(" * 50 + ".Prompt" + ")" * 50 + " }}",
        '{{ "' * 30000,
    ],
    ids=range(9),
)
def test_a_damaged_template_is_refused(source):
    with pytest.raises(GoTemplateError):
        to_jinja(source)


def test_an_unknown_function_is_refused_only_where_it_is_reached():
    with pytest.raises(TemplateRefusalError, match="uses urlquery"):
        render("{{ urlquery .Prompt }}")
