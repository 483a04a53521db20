"""Pure Python references for the baseline tokenizers, which stored models depend on."""

import hashlib
import re
import string

from nltk.stem import PorterStemmer
from nltk.tokenize import TweetTokenizer
from nltk.tokenize.casual import remove_handles

MAX_CHUNK_LENGTH = 120
STEMMED_ENDINGS = ("s", "e", "i", "y", "ed", "ing", "al", "ll", "ful", "er", "or", "ion", "ism", "ic", "nt", "ou")

nltk_tokenizer = TweetTokenizer(preserve_case=False, strip_handles=True, reduce_len=True)
stemmer = PorterStemmer()


def hash_token(token):
    return int.from_bytes(hashlib.blake2s(token.encode(errors="ignore"), digest_size=8).digest(), "little") | 1


def tokenize_words(text):
    punctuation = f"[{re.escape(string.punctuation)}‘’“”„«»–—…¡¿]"
    return [word for chunk in _split_long_chunks(text.split()) if (word := re.sub(punctuation, "", chunk.lower()))]


def tokenize_tweet(text, stop_words):
    return [
        stemmer.stem(word) if word.endswith(STEMMED_ENDINGS) else word
        for chunk in _split_long_chunks(_split_tweet(text))
        for word in map(str.lower, _tokenize_tweet_chunk(chunk))
        if word not in stop_words and word not in string.punctuation
    ]


def _split_long_chunks(chunks):
    return [
        chunk[start : start + MAX_CHUNK_LENGTH] for chunk in chunks for start in range(0, len(chunk), MAX_CHUNK_LENGTH)
    ]


def _split_tweet(text):
    for pattern in (r"\$\w*", r"^RT\s+", r"https?://\S+", "#"):
        text = re.sub(pattern, "", text)
    if re.search(r" (?:\.|[*)-]? ?\d\d\d)", text):
        return re.findall(r"(?:\S+|(?<=[\d.*)-]) +(?=[\d.*()-]))+", text)
    return text.split()


def _tokenize_tweet_chunk(chunk):
    if re.fullmatch(r"@\w{1,15}:?", chunk, re.ASCII):
        return []
    if "&" in chunk:
        return nltk_tokenizer.tokenize(chunk)
    chunk = re.sub(r"(.)\1{3,}", r"\1\1\1", remove_handles(chunk))
    word = re.fullmatch(r'"?([A-Za-z]+)(?:[.,"]|[!?]*)', chunk)
    return [word[1]] if word else nltk_tokenizer.PHONE_WORD_RE.findall(chunk)
