"""What the exports of the text recipes say about their tokens."""

_CUTS = {
    "words": "at white space",
    "characters": "into characters",
    "subwords": "at white space, with ▁ before each word, and around each run of punctuation; "
    "then take the longest known pieces, from the left",
}


def tokens_are(unit: str) -> str:
    return (
        f"Compose the text's accents (NFC), and cut it {_CUTS[unit]}. "
        "A token's number is that of its line in `vocabulary.txt`, from 0. An unknown token is `<unk>`."
    )
