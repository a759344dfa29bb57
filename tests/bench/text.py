"""Seeded conversations that look, and compress, like real ones."""

import itertools
import json
import random
import string
from dataclasses import dataclass

from tests.support import talk

MESSAGES_A_TURN = 4
QUESTION_BYTES, RESULT_BYTES, REPLY_BYTES = 200, 2000, 600
TOOLS = ("search_docs", "look_up_order", "query_metrics", "read_ticket")
# Commonest first.
VOCABULARY = """
the of and to a in is that for it with as on was be by this are or from at not but have you which
an we can has will if their all more when there been one would about so up out what some into than
them only other new could after also any should first over because most between before under while
order customer account payment invoice delivery report request service error change week number
price refund address shipment product team server query release policy contract balance warehouse
ticket message database region supplier schedule discount network latency budget meeting forecast
check send update confirm arrive cancel return charge review approve replace deploy measure
compare explain include require expect receive increase reduce resolve migrate restart estimate
recommend late missing pending recent monthly previous available damaged urgent average partial
international yesterday tomorrow already usually probably however although instead otherwise
roughly immediately Monday Friday March October Lisbon Osaka Toronto Nairobi Zürich Kraków café
doesn’t we’ll customer’s subscription inventory threshold signature certificate timeout replica
backlog quarter margin carrier customs tracking receipt voucher upgrade outage incident dashboard
export spreadsheet attachment permission password browser version feature setting language
currency exchange deposit transfer statement interest insurance claim warranty repair technician
appointment building entrance parcel weight volume pallet container harbour flight booking
passenger luggage hotel reservation deadline milestone proposal draft summary evidence sample
experiment baseline variance percentile capacity traffic storage backup archive retention audit
compliance exception approval manager colleague
"""
WORDS = VOCABULARY.split()
ZIPF = list(itertools.accumulate(1 / (rank + 8) for rank in range(len(WORDS))))


@dataclass(frozen=True)
class Turn:
    question: str
    tool: str
    call_id: str
    arguments: dict
    result: str
    reply: str

    def messages(self, format="openai_chat"):
        arguments = json.dumps(self.arguments)
        return [
            talk.user(self.question, format),
            *talk.calls(format, self.call_id, name=self.tool, arguments=arguments),
            talk.result(format, self.call_id, self.result),
            talk.assistant(self.reply, format),
        ]


def flatten(turns, format="openai_chat"):
    return [message for turn in turns for message in turn.messages(format)]


class Author:
    def __init__(self, seed=0):
        self._random = random.Random(seed)

    def turns(self, count, shrink=1):
        return [self.turn(shrink) for _ in range(count)]

    def turn(self, shrink=1):
        """Each text is within a quarter of its stated size, over `shrink`, and that on average."""
        question, result, reply = (
            round(size / shrink * self._random.uniform(0.75, 1.25))
            for size in (QUESTION_BYTES, RESULT_BYTES, REPLY_BYTES)
        )
        return Turn(
            question=self.prose(question - 1) + "?",
            tool=self._random.choice(TOOLS),
            call_id="call_" + self._token(24),
            arguments={"query": self._words(5), "limit": self._random.randint(1, 20)},
            result=self._records(result) if self._random.random() < 0.5 else self.prose(result),
            reply=self.prose(reply - 1) + ".",
        )

    def prose(self, size):
        text = ""
        while len(text) < size:
            text += self._sentence() + self._random.choice([" ", " ", " ", "\n\n"])
        return text[:size].rstrip()

    def _sentence(self):
        pick = self._random
        detail = pick.choice(
            [
                "",
                f", {self._words(4)}",
                f" ({pick.uniform(1, 9000):.2f})",
                f' "{self._words(2)}"',
                f" #{pick.randrange(10**6)}",
            ]
        )
        return f"{self._words(pick.randint(5, 14)).capitalize()}{detail}."

    def _records(self, size):
        """JSON inside a string, as many tools return, so that every quote is escaped."""
        records, length = [], 0
        while length < size - 100:
            record = {
                "id": self._token(12),
                "title": self._words(4),
                "score": round(self._random.random(), 4),
                "snippet": self._sentence(),
            }
            records.append(json.dumps(record, ensure_ascii=False))
            length += len(records[-1]) + 2
        return f"[{', '.join(records)}]"

    def _words(self, count):
        return " ".join(self._random.choices(WORDS, cum_weights=ZIPF, k=count))

    def _token(self, length):
        return "".join(self._random.choices(string.ascii_letters + string.digits, k=length))
