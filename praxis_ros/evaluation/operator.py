"""The person at the keyboard during an evaluation on a real cell."""

import select
import sys
import termios
from collections.abc import Collection

MARKS = {"s": True, "success": True, "f": False, "failure": False, "u": None, "unjudged": None}


class Operator:
    """Answers may also come through a pipe, one line per question. End of input quits."""

    def __init__(self) -> None:
        self.can_interrupt = sys.stdin.isatty()

    def say(self, text: str) -> None:
        print(text, flush=True)

    def confirms(self, move: str) -> bool:
        return self._ask(f"{move}, q quits: ", ("", "q", "quit")) == ""

    def wants_to_stop(self) -> bool:
        """Does not wait."""
        return self.can_interrupt and bool(select.select([sys.stdin], [], [], 0)[0])

    def mark(self) -> bool | None:
        """Raises `EOFError` at the end of input."""
        answer = self._ask("s for success, f for failure, u to leave it unjudged: ", MARKS)
        if answer is None:
            raise EOFError
        return MARKS[answer]

    def _ask(self, question: str, answers: Collection[str]) -> str | None:
        while True:
            if self.can_interrupt:  # a key that was pressed early must not start the arm
                termios.tcflush(sys.stdin, termios.TCIFLUSH)
            print(question, end="" if self.can_interrupt else "\n", flush=True)
            if not (line := sys.stdin.buffer.readline()):
                return None
            if (answer := line.decode(errors="replace").strip().lower()) in answers:
                return answer
