"""What the processes of test_kills.py asked and were told, in a file that survives their death.

All append to one file. So the number of a line is a clock on which they agree.
"""

import json
import math
import os
from dataclasses import dataclass
from typing import Any

NEVER = math.inf


class Log:
    """One process's end of the file. `life` is a number that no other process has."""

    def __init__(self, path, role, life):
        self._path, self._who = path, {"role": role, "life": life}

    def note(self, name, **facts):
        """Record something that takes no time."""
        self._append(kind="note", name=name, facts=facts)

    def call(self, name, function, **facts):
        """Record the start of a call, and then what it returns or raises."""
        self._append(kind="call", name=name, facts=facts)
        try:
            result = function()
        except Exception as error:
            self._append(kind="answer", error=f"{type(error).__name__}: {error}")
            raise
        self._append(kind="answer", result=result)
        return result

    def _append(self, **fields):
        # The newline comes first, so that a line which a kill has cut spoils no other.
        with open(self._path, "ab", buffering=0) as file:
            file.write(f"\n{json.dumps(self._who | fields)}".encode())


@dataclass(eq=False)
class Entry:
    """A note or a call. A call without an answer has ended with the death of its process."""

    role: str
    life: int
    name: str
    facts: dict[str, Any]
    began: int
    ended: float
    has_returned: bool = False
    result: Any = None
    error: str | None = None

    def __getitem__(self, fact):
        return self.facts[fact]

    def overlaps(self, start, end):
        return self.began < end and self.ended > start

    def __str__(self):
        answer = self.error or f"{self.result!s:.200}"
        return f"lines {self.began}-{self.ended}, {self.role}: {self.name} {self.facts} {answer}"


def read_log(path: os.PathLike) -> list[Entry]:
    entries, under_way = [], {}
    with open(path) as file:
        for number, line in enumerate(file, 1):
            try:
                fields = json.loads(line)
            except ValueError:
                continue
            kind, life = fields.pop("kind"), fields["life"]
            if kind == "answer":
                call = under_way.pop(life)
                call.ended, call.has_returned = number, "result" in fields
                call.result, call.error = fields.get("result"), fields.get("error")
            elif kind == "call":
                under_way[life] = Entry(**fields, began=number, ended=NEVER)
                entries.append(under_way[life])
            else:
                entries.append(Entry(**fields, began=number, ended=number))
                if fields["name"] == "killed" and life in under_way:
                    under_way.pop(life).ended = number
    return entries
