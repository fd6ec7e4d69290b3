"""Finds the parts of a schema that cannot be enforced, and takes out only those.

llguidance says that it cannot compile a schema, but not where. So we ask it about the parts.
"""

import functools
from typing import Any

import llguidance

from inferry.chat import json_grammar, schemas
from inferry.chat.schemas import Gap, Schema, Simplified
from inferry.system.turns import Turns

LONGEST_REMEMBERED = 2**13  # Characters of a grammar.
MOST_TRIALS = 32  # Of the whole schema, in the search for references that cannot be followed.

_trials = Turns(2)  # Each is a compilation, which a cancelled job gives up before it begins.


def repair(simplified: Simplified) -> None:
    """Changes the schema and its definitions until they compile, and adds to its gaps."""
    schema, definitions = simplified.schema, simplified.definitions
    if not _fault(schema, definitions):
        return
    repairer = _Repairer(simplified)
    for part in [schema, *definitions.values()]:
        repairer.repair(part)
    if reason := _fault(schema, definitions):
        repairer.cut_references(reason)


class _Repairer:
    def __init__(self, simplified: Simplified) -> None:
        self._simplified = simplified
        # While one part is tried, whatever it refers to allows anything.
        self._stand_ins: dict[str, Schema] = {name: {} for name in simplified.definitions}

    def repair(self, schema: Schema) -> None:
        if not isinstance(schema, dict) or not self._fault(schema):
            return
        for holder, key in list(schemas.children(schema)):
            is_optional = holder is schema.get("properties") and key not in schema.get(
                "required", ()
            )
            may_be_absent = is_optional or holder is schema.get("anyOf")
            if may_be_absent and self._fault(holder[key]).startswith("no value fits"):
                holder[key] = False
            else:
                self.repair(holder[key])
        if self._fault(schema):
            self._keep_sound_keywords(schema)

    def _keep_sound_keywords(self, schema: dict[str, Any]) -> None:
        """Puts the keywords back one by one, the weightiest first, and leaves out any that fail."""
        given = schema.copy()
        schema.clear()
        for keyword in sorted(given, key=lambda each: (each != "type", each != "properties")):
            reason = self._fault(schema | {keyword: given[keyword]})
            if not reason:
                schema[keyword] = given[keyword]
                continue
            self._add_gap(schema, keyword, reason)
            loosened = {"anyOf": given[keyword]}
            if keyword == "oneOf" and "anyOf" not in given and not self._fault(schema | loosened):
                schema |= loosened

    def cut_references(self, reason: str) -> None:
        """The parts compile alone, but not together. It finds the references to blame by halves."""
        schema, definitions = self._simplified.schema, self._simplified.definitions
        parts = [part for part in self._simplified.parts if "$ref" in part]
        references = {id(part): part.pop("$ref") for part in parts}
        groups = [parts]
        trials = 0
        while groups:
            group = groups.pop()
            trials += 1
            if trials <= MOST_TRIALS:
                for part in group:
                    part["$ref"] = references[id(part)]
                if not _fault(schema, definitions):
                    continue
                for part in group:
                    del part["$ref"]
                if len(group) > 1:
                    groups += [group[len(group) // 2 :], group[: len(group) // 2]]
                    continue
            for part in group:
                self._add_gap(part, "$ref", reason)

    def _fault(self, schema: Schema) -> str:
        return _fault(schema, self._stand_ins)

    def _add_gap(self, schema: dict[str, Any], keyword: str, reason: str) -> None:
        path = self._simplified.paths.get(id(schema), ())
        self._simplified.gaps.append(Gap(path, keyword, reason))


def _fault(schema: Schema, definitions: dict[str, Schema]) -> str:
    """Why llguidance cannot compile the schema; empty if it can."""
    grammar = "start: " + json_grammar.expression(schema, definitions)
    return _remembered_fault(grammar) if len(grammar) < LONGEST_REMEMBERED else _fault_in(grammar)


@functools.lru_cache(maxsize=1024)  # An agent sends the same tools at every turn.
def _remembered_fault(grammar: str) -> str:
    return _fault_in(grammar)


def _fault_in(grammar: str) -> str:
    with _trials.take(len(grammar)):
        error = llguidance.LLMatcher.validate_grammar(grammar)
    if not error:
        return ""
    if "Unsatisfiable" in error.partition("\n")[0]:
        return "no value fits it"
    if "oneOf constraints" in error.partition("\n")[0]:
        return "a value may fit two of its branches; use anyOf"
    lines = error.splitlines()
    cause = next((line for line in lines if line.startswith("error: ")), lines[0])
    return cause.removeprefix("error: ").rpartition("failed to compile JSON schema: ")[2][:200]
