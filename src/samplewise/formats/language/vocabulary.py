"""The numbering of tokens that the text recipes share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from pathlib import Path

from samplewise.errors import UserError
from samplewise.formats.text import read_lines

PAD, UNKNOWN, START, END = "<pad>", "<unk>", "<bos>", "<eos>"
SPECIALS = (PAD, UNKNOWN, START, END)
"""With these, the default, the numbers are 0 for padding, 1 for unknown, 2 for start and 3 for end."""

_CODE_POINT = re.compile(r"<U\+([0-9A-F]{4})>")


class Vocabulary:
    """Tokens in order. `tokens` is a plain list: give it to `run.remember`, and rebuild the vocabulary from it.

    >>> vocabulary = Vocabulary.from_counts({"cat": 2, "the": 5, "mat": 1}, min_count=2)
    >>> vocabulary.tokens
    ['<pad>', '<unk>', '<bos>', '<eos>', 'the', 'cat']
    >>> vocabulary.decode(vocabulary.encode(["the", "mat"]))
    ['the', '<unk>']
    """

    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = list(tokens)
        self.numbers = {token: number for number, token in enumerate(self.tokens)}
        self.unknown = self.numbers[UNKNOWN]
        # A text that spells out '<pad>' or '<eos>' must not mask or end its line.
        self._in_text = {token: number for token, number in self.numbers.items() if token not in SPECIALS}

    @classmethod
    def from_counts(
        cls,
        counts: Mapping[str, int],
        *,
        specials: Sequence[str] = SPECIALS,
        min_count: int = 1,
        max_size: int | None = None,
    ) -> "Vocabulary":
        """Number the `specials`, and then the commonest tokens. `max_size` includes the specials."""
        common = [token for token, count in counts.items() if count >= min_count and token not in SPECIALS]
        common.sort(key=lambda token: (-counts[token], token))
        kept = common if max_size is None else common[: max(0, max_size - len(specials))]
        if not kept:
            raise UserError(
                f"none of the text's {len(counts):,} different tokens is left in the vocabulary; "
                "lower --min-count, raise the vocabulary's size, or give more text"
            )
        return cls([*specials, *kept])

    @classmethod
    def read(cls, path: Path, *, specials: Sequence[str] = SPECIALS) -> "Vocabulary":
        """Read a token a line, with or without a count after it. The `specials` come first, listed or not."""
        lines: dict[str, int] = {}
        for number, line in enumerate(read_lines(path), 1):
            if not (fields := line.split()):
                continue
            if len(fields) > 2 or (len(fields) == 2 and not fields[1].isdecimal()):
                raise UserError(
                    f"{path}, line {number}: {line!r:.60} is more than a token and its count; write one token a line"
                )
            token = chr(int(code[1], 16)) if (code := _CODE_POINT.fullmatch(fields[0])) else fields[0]
            token = token if token.isspace() else fields[0]
            if lines.setdefault(token, number) != number:
                raise UserError(f"{path}, line {number}: {token!r:.60} is on line {lines[token]} too; remove one")
        if not (listed := [token for token in lines if token not in SPECIALS]):
            raise UserError(f"{path} lists no tokens; write one token a line")
        return cls([*specials, *listed])

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, tokens: Iterable[str]) -> list[int]:
        return list(map(self._in_text.get, tokens, repeat(self.unknown)))

    def decode(self, numbers: Iterable[int]) -> list[str]:
        return [self.tokens[number] for number in numbers]

    def as_text(self) -> str:
        """Return the file that `read` reads. A token that is white space is written as in `<U+0020>`."""
        return "".join(f"<U+{ord(token):04X}>\n" if token.isspace() else f"{token}\n" for token in self.tokens)
