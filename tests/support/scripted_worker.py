"""The processes behind `scripted_model.py`.

With arguments, this is `inferry` with its workers replaced. With none, it is such a worker: the
real one, except that the logits of each reply favour the script.
"""

import functools
import json
import os
import runpy
import sys
from pathlib import Path

from inferry.system import process

FOLDER = Path(os.environ["SCRIPT_FOLDER"])
LEAD = 100  # Of a favoured token's logit over the next best, so that no temperature matters.


def take_reply(text, tokens):
    """Records a prompt, and gives the reply whose turn it is."""
    replies = json.loads((FOLDER / "replies.json").read_text())
    with (FOLDER / "prompts.jsonl").open("a+") as prompts:
        prompts.seek(0)
        turn = len(prompts.readlines())
        prompts.write(json.dumps({"text": text, "tokens": tokens}) + "\n")
    return replies[min(turn, len(replies) - 1)].encode()


@functools.cache
def spellings(tokenizer, count):
    return [tokenizer.token_bytes(token) for token in range(count)]


def favour(row, rest, vocabulary, ends):
    """Ranks the tokens that begin the rest of the script, longest first, and then the end."""
    row[list(ends)] = LEAD
    for token, spelled in enumerate(vocabulary):
        if spelled and rest.startswith(spelled):
            row[token] = LEAD * (1 + len(spelled))


def run_worker():
    from inferry.chat.choice import ChoiceRun
    from inferry.service import worker

    construct, accept = ChoiceRun.__init__, ChoiceRun.accept

    def scripted_construct(run, settings, *others, **more):
        construct(run, settings, *others, **more)
        run.script_settings = settings
        prompt = list(run.sequence.tokens)
        spelled = b"".join(map(settings.tokenizer.token_bytes, prompt))
        run.script = take_reply(spelled.decode(errors="replace"), prompt)

    def scripted_accept(run, positions, logits):
        settings, sequence = run.script_settings, run.sequence
        vocabulary = spellings(settings.tokenizer, logits.shape[1])
        tokens = [*sequence.tokens, *sequence.draft.tokens]
        for position, row in zip(positions, logits, strict=True):
            if position + 1 >= sequence.prompt_length:
                reply = tokens[sequence.prompt_length : position + 1]
                said = b"".join(vocabulary[token] for token in reply)
                rest = run.script[len(said) :] if run.script.startswith(said) else b""
                favour(row, rest, vocabulary, settings.sampling.ends)
        return accept(run, positions, logits)

    ChoiceRun.__init__, ChoiceRun.accept = scripted_construct, scripted_accept
    worker.main()


def run_inferry():
    start_child = process.start_child
    replaced = {"inferry.service.worker": __spec__.name}
    process.start_child = lambda module: start_child(replaced.get(module, module))
    runpy.run_module("inferry", run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1:]:
        run_inferry()
    else:
        run_worker()
