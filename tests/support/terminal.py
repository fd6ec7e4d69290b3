"""A program on a real pseudo-terminal, whose screen a test can read."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
import time

import pyte

from tests.support import hear_interrupts

CTRL_C = "\x03"
CTRL_D = "\x04"
ALT_ENTER = "\x1b\r"
UP = "\x1b[A"


def pasted(text):
    """What a terminal sends for a paste, once the program has asked for bracketed pastes."""
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


class Screen(pyte.Screen):
    """An emulated screen that also keeps the rows that have scrolled off its top."""

    def __init__(self, columns, lines):
        super().__init__(columns, lines)
        self._scrolled = []
        self._stream = pyte.ByteStream(self)

    def feed(self, data):
        self._stream.feed(data)

    def index(self):
        if self.cursor.y == self.lines - 1:
            self._scrolled.append(self._row(0))
        super().index()

    def _row(self, y):
        row = self.buffer[y]
        return "".join([row[x].data for x in range(max(row, default=-1) + 1)]).rstrip()

    @property
    def text(self):
        return "\n".join(self._scrolled + [self._row(y) for y in range(self.lines)]).rstrip()

    def look_of(self, words):
        """The first character of the words' last place on the screen, with its attributes."""
        y = max(y for y in range(self.lines) if words in self._row(y))
        return self.buffer[y][self._row(y).index(words)]


class Terminal:
    def __init__(self, command, *, env, cwd, columns=120, lines=30, stdout=None):
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        self.screen = Screen(columns, lines)
        self.screen.write_process_input = self.type  # It answers where the cursor is.
        self.received = b""
        unset = ("COLUMNS", "LINES", "NO_COLOR")
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=theirs,
            stdout=stdout or theirs,
            stderr=theirs,
            cwd=cwd,
            env={name: os.environ[name] for name in os.environ if name not in unset}
            | {"TERM": "xterm-256color", "PYTHONUTF8": "1", **env},
            start_new_session=True,
            preexec_fn=_take_the_terminal,
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def wait_for(self, condition, seconds=90):
        """Reads until the screen's text meets the condition. The deadline only prevents a hang."""
        deadline = time.monotonic() + seconds
        while not condition(self.screen.text):
            assert time.monotonic() < deadline, self.screen.text
            assert self._read(), self.screen.text

    def wait_for_exit(self, seconds=90):
        deadline = time.monotonic() + seconds
        while self._read():
            assert time.monotonic() < deadline, self.screen.text
        return self.process.wait(seconds)

    def _read(self):
        """Returns False once the program has closed the terminal."""
        if not select.select([self._ours], [], [], 0.1)[0]:
            return True
        try:
            data = os.read(self._ours, 2**16)
        except OSError:
            return False
        self.received += data
        self.screen.feed(data)
        return bool(data)

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._ours)[3] & termios.ECHO)


def _take_the_terminal():
    hear_interrupts()
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
