"""Turns sentences into typed records, all at once, from asyncio."""

import asyncio

import pydantic

import inferry

SENTENCES = [
    "The Eiffel Tower in Paris was finished in 1889.",
    "Sydney opened its Opera House in 1973.",
]


class Building(pydantic.BaseModel):
    name: str
    city: str
    year: int


async def main() -> None:
    async with inferry.Session() as session:
        chat = session.text("HuggingFaceTB/SmolLM2-360M-Instruct")
        system = "Give the building's name, its city and its year, as JSON."
        jobs = [
            chat.submit(sentence, system=system, json_schema=Building, max_tokens=60)
            for sentence in SENTENCES
        ]
        for reply in await asyncio.gather(*jobs):
            print(repr(reply.parsed))


asyncio.run(main())
