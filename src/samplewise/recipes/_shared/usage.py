"""What the exports of the text recipes say about their tokens."""

_CUTS = {
    "words": "at white space",
    "characters": "into characters",
    "subwords": "at white space, with ▁ before each word, and around each run of punctuation and symbols "
    "(Unicode categories P and S); then take the longest known pieces, from the left; a character that begins none "
    "stands alone",
}


def tokens_are(unit: str) -> str:
    spaces = " White space is written there by its code point, as in `<U+0020>`." * (unit == "characters")
    return (
        f"Compose the text's accents (NFC), and cut it {_CUTS[unit]}. "
        f"A token's number is that of its line in `vocabulary.txt`, from 0.{spaces} An unknown token is `<unk>`."
    )
