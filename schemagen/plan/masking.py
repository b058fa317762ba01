"""Hides the texts of a config that nobody should read in a checkpoint.

A secret, such as a password, is replaced by a mask, and is never compared. A *doubtful* text
might hold one, as a URL's query might. It is replaced by a salted digest, so a change still shows.
"""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from schemagen.plan.paths import Path, any_covers, parse_patterns
from schemagen.plan.spec import Spec

MASK = "**********"

_PASSWORDS = ("password", "passwd", "passphrase")
# These mark a secret even at the end of a longer word, as in PGPASSWORD.
_SECRET_ENDINGS = (*_PASSWORDS, "secret", "credential", "apikey", "accesskeyid", "authorization")
_SECRET_WORDS = frozenset({"auth", "bearer", "cookie", "creds", "jwt", "pwd", "webhook"})
# A `key` is mostly a field's name, unless one of these words comes before it.
_SECRET_KEYS = re.compile(
    "access|account|admin|anthropic|api|app|auth|aws|client|comet|deploy|encryption|hf|licen[cs]e|"
    "master|openai|private|sas|secret|service|signing|ssh|storage|subscription|wandb"
)
# A `token` is a secret, unless one of these words makes it a piece of a vocabulary.
_VOCABULARY = re.compile(
    "[bes]o[a-z]|assistant|audio|begin|blank|class|cls|delimiter|end|first|image|img|lang|last|"
    "mask|middle|newline|next|oov|pad|padding|per|placeholder|prefix|query|reasoning|response|"
    "sentinel|sep|separator|space|special|start|stop|sub|suffix|task|text|think|turn|unk|unknown|"
    "video|vision"
)
_SPECIAL_TOKEN = re.compile(r"<\S+>|\[\S+\]")
# Under a name with one of these words, a text is a token unless it is short.
_DOUBTFUL_WORDS = frozenset({"auth", "dsn", "key", "keys", "secret", "webhook"})
_SHORT = re.compile(r"\D{0,15}|.{0,7}")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_URL_AFTER_SCHEME = re.compile(r"(?<=://)\S+")
_PORT = re.compile(r"[0-9]+([/?,]|$)")
_QUERY_VALUE = re.compile(r"(?<![^&#])([^&#=]*=)[^&#]+")
_NAME_BEFORE_VALUE = re.compile(r"(?<![\w.-])(?:([\w.-]+)=|(--[\w.-]+) +(?!-))(?=\S)")
_VALUE, _VALUE_IN_QUERY = re.compile(r"\S+"), re.compile(r"[^\s&]*")
_LONG_WORD = re.compile(r"[\w+/=-]{20,}", re.ASCII)
_SURELY_RANDOM = re.compile(r"[0-9a-fA-F-]{32}|[a-z]{24}|[A-Z0-9]{20}|[A-Za-z0-9]{32}")
_SWITCH = re.compile(r"(?=[a-z][A-Z0-9]|[0-9][A-Za-z]|[A-Z][0-9]|[A-Z]{2}[a-z])")
_DIGEST = re.compile(r"(?P<shown>.*) scrypt:(?P<salt>[0-9a-f]{16}):(?P<digest>[0-9a-f]{32})", re.S)
_LOCAL_PATH = re.compile(r"^~?/[\w.-]+/?$|(?:file://|(?<![^\s=,:\"'(\[]))~?/[\w.-]+/[^\s,\"')\]]*")

_MIN_ECHO = 8  # A shorter secret could appear in other texts by chance.
_MAX_ECHOES = 100
_MAX_DIGESTS_IN_A_LIST = 16  # A longer list has one digest, since each is slow.


@dataclass(frozen=True)
class Secrets:
    """The rule for what to hide, with a schema's corrections to it.

    Attributes:
        also: the keys that the schema declares secret.
        exempt: the keys that the schema declares readable.
        digested: the keys whose values are stored as digests, whatever they are.
    """

    also: tuple[Path, ...] = ()
    exempt: tuple[Path, ...] = ()
    digested: frozenset[Path] = frozenset()

    @classmethod
    def of(cls, spec: Spec) -> "Secrets":
        """Returns the rule with the `secrets` and `not_secret` options of a schema."""
        return cls(parse_patterns(spec.secrets), parse_patterns(spec.not_secret))

    def mask(self, value: Any, key: Path = ()) -> Any:
        """Returns a JSON value without its secrets. `key` is where it lies in the config."""
        # A secret may recur under an innocent key, as in a copy of the command line, so these
        # echoes are masked too.
        found = {text for text in self._find(value, key) if len(text) >= _MIN_ECHO}
        echoes = sorted(found, key=lambda text: (-len(text), text))[:_MAX_ECHOES]
        return self._mask(value, key, echoes)

    def conceal(self, value: Any, salt: str, key: Path = (), *, every_text: bool = False) -> Any:
        """Returns a masked JSON value as it is stored, with a digest for each doubtful text.

        `https://host/a?sig=abc` becomes `https://host/a?sig=********** scrypt:SALT:DIGEST`. With
        `every_text`, every string is hidden so, and has no readable part.
        """
        if isinstance(value, dict) or _has_few_digests(value):
            inner = {
                name: self.conceal(item, salt, (*key, name), every_text=every_text)
                for name, item in _children(value)
            }
            return inner if isinstance(value, dict) else list(inner.values())
        stored = _parse_digest(value)
        if stored is not None:
            return value.replace(stored["shown"], MASK, 1) if every_text else value
        shown = MASK if every_text and _has_text(value) else self.readable_part(value, key)
        if shown is value or shown == value:
            return value
        return f"{shown if isinstance(shown, str) else MASK} scrypt:{salt}:{_digest(value, salt)}"

    def readable_part(self, value: Any, key: Path) -> Any:
        """Returns a masked value without the parts that may be a token."""
        if isinstance(value, list):
            return [self.readable_part(item, (*key, index)) for index, item in _children(value)]
        if isinstance(value, dict) or any_covers(self.exempt, key):
            return value
        if any(key[:length] in self.digested for length in range(len(key) + 1)):
            return MASK
        if not isinstance(value, str):
            return value
        is_doubtful = any(_DOUBTFUL_WORDS.intersection(_words(name)) for name in key[-1:])
        if is_doubtful and not _SHORT.fullmatch(value):
            return MASK
        return _without_tokens(value)

    def _is_secret(self, value: Any, key: Path) -> bool:
        if value is None or isinstance(value, bool) or any_covers(self.exempt, key):
            return False
        if any_covers(self.also, key):
            return True
        if not isinstance(value, str):  # YAML reads a password of digits as a number.
            return bool(key) and key[-1].lower().endswith(_PASSWORDS)
        return any(map(is_secret_name, key)) and not _SPECIAL_TOKEN.fullmatch(value)

    def _find(self, value: Any, key: Path) -> Iterator[str]:
        if isinstance(value, dict | list):
            for name, inner in _children(value):
                yield from self._find(inner, (*key, name))
        elif isinstance(value, str) and self._is_secret(value, key):
            yield value

    def _mask(self, value: Any, key: Path, echoes: list[str]) -> Any:
        if isinstance(value, list):
            return self._mask_list(value, key, echoes)
        if isinstance(value, dict):
            return {
                mask_urls(name): self._mask(inner, (*key, name), echoes)
                for name, inner in value.items()
            }
        if self._is_secret(value, key):
            return MASK
        if not isinstance(value, str) or any_covers(self.exempt, key):
            return value
        for echo in echoes:
            value = value.replace(echo, MASK)
        return _mask_assignments(_mask_logins(value))

    def _mask_list(self, items: list[Any], key: Path, echoes: list[str]) -> list[Any]:
        masked = []
        flag = ""  # In `["--hf-token", "abc"]`, it names the item after it.
        for index, item in _children(items):
            masked.append(self._mask(item, (*key, flag or index), echoes))
            is_flag = isinstance(item, str) and item.startswith("-") and "=" not in item
            flag = item if is_flag else ""
        return masked


def is_secret_name(name: str) -> bool:
    """Returns whether a key's last words say that it holds a secret, in any case or style."""
    words = _words(name)
    if not words:
        return False
    singular = "".join(words).removesuffix("s")
    if singular.endswith(_SECRET_ENDINGS) or words[-1] in _SECRET_WORDS:
        return True
    if words[-1].endswith("token"):
        return not _VOCABULARY.fullmatch(_word_before(words, "token"))
    for ending in ("key", "keys", "tokens"):
        if words[-1].endswith(ending):
            return bool(_SECRET_KEYS.fullmatch(_word_before(words, ending)))
    return False


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _word_before(words: list[str], ending: str) -> str:
    """Returns `api` for both `api_key` and `APIKEY`."""
    stem = words[-1].removesuffix(ending)
    if stem or len(words) == 1:
        return stem
    return words[-2]


def mask_urls(text: str) -> str:
    """Masks the password and the values of the query in each URL that the text holds."""

    def mask(url: re.Match[str]) -> str:
        address, mark, query = url[0].partition("?")
        return address + mark + _QUERY_VALUE.sub(rf"\1{MASK}", query)

    return _URL_AFTER_SCHEME.sub(mask, _mask_logins(text))


def _mask_logins(text: str) -> str:
    def mask(url: re.Match[str]) -> str:
        return _mask_login(url[0], is_web=text.endswith(("http://", "https://"), 0, url.start()))

    return _URL_AFTER_SCHEME.sub(mask, text)


def _mask_login(url: str, is_web: bool) -> str:
    """Masks the password or token in a URL that lacks its scheme.

    A password may hold any character, since few people escape it.
    """
    login, at, rest = url.rpartition("@")
    user, colon, password = login.partition(":")
    if not at or "/" in user:
        return url
    if not colon:  # On the web, a name without a password is a token.
        return f"{MASK}@{rest}" if is_web else url
    if _PORT.match(password) and not password.isdigit():
        return url
    return f"{user}:{MASK}@{rest}"


def _mask_assignments(text: str) -> str:
    """Masks the value in `--hf_token=abc`, `--hf_token abc` or `host=db password=abc`."""
    parts, position = [], 0
    for name in _NAME_BEFORE_VALUE.finditer(text):
        if name.start() < position or not is_secret_name(name[1] or name[2]):
            continue
        is_in_query = text.endswith(("?", "&"), 0, name.start())
        value = (_VALUE_IN_QUERY if is_in_query else _VALUE).match(text, name.end())
        assert value is not None
        parts += [text[position : name.end()], MASK]
        position = value.end()
    return "".join(parts) + text[position:]


def _without_tokens(text: str) -> str:
    """Masks the queries of URLs, or the whole text if a long word in it looks random."""
    text = mask_urls(text)
    for word in _LONG_WORD.findall(text):
        parts = [word, *(part for part in word.split("/") if len(part) >= 20)]
        # A random word switches between letter cases and digits far more often than a name does.
        switches = max(len(_SWITCH.findall(part)) / len(part) for part in parts)
        if switches >= 0.25 or _SURELY_RANDOM.search(word):
            return MASK
    return text


def mask_local_paths(value: Any) -> Any:
    """Returns a JSON value without absolute paths, which may name a user or a machine."""
    if isinstance(value, list):
        return [mask_local_paths(item) for item in value]
    if isinstance(value, dict):
        return {mask_local_paths(name): mask_local_paths(inner) for name, inner in value.items()}
    if isinstance(value, str):
        return _LOCAL_PATH.sub(MASK, value)
    return value


def without(value: Any, keys: Sequence[Path], key: Path = ()) -> Any:
    """Returns a JSON value with a mask in place of whatever lies under one of `keys`."""
    if key and any_covers(keys, key):
        return MASK
    if not isinstance(value, dict | list):
        return value
    inner = {name: without(item, keys, (*key, name)) for name, item in _children(value)}
    return inner if isinstance(value, dict) else list(inner.values())


def salt_for(stored: Any) -> str:
    """Returns the salt of the digests in a stored config, or a new one if it has none."""
    found = _DIGEST.match(json.dumps(stored))
    return found["salt"] if found else os.urandom(8).hex()


def has_digest(value: Any) -> bool:
    """Returns whether a JSON value holds a salted digest anywhere."""
    return _DIGEST.match(json.dumps(value)) is not None


def _parse_digest(value: Any) -> re.Match[str] | None:
    return _DIGEST.fullmatch(value) if isinstance(value, str) else None


def _digest(value: Any, salt: str) -> str:
    return _scrypt(json.dumps(value), salt)


@functools.lru_cache(1024)
def _scrypt(text: str, salt: str) -> str:
    return hashlib.scrypt(text.encode(), salt=salt.encode(), n=2**12, r=8, p=1, dklen=16).hex()


def _has_text(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, str) for item in items)


def _has_few_digests(value: Any) -> bool:
    """Returns whether `value` is a list whose items are concealed one by one."""
    if not isinstance(value, list):
        return False
    has_sections = any(isinstance(item, dict | list) for item in value)
    return has_sections or len(value) <= _MAX_DIGESTS_IN_A_LIST


def may_be_equal(first: Any, second: Any) -> bool:
    """Returns whether two values differ only in what a mask hides, or in being digested."""
    if MASK in (first, second):
        return True
    ours, theirs = _parse_digest(first), _parse_digest(second)
    if ours and theirs and ours["salt"] == theirs["salt"]:
        return ours["digest"] == theirs["digest"]
    if ours and theirs:  # Under other salts, only the readable parts can be compared.
        return may_be_equal(ours["shown"], theirs["shown"])
    if ours:
        return _is_digest_of(ours, second)
    if theirs:
        return _is_digest_of(theirs, first)
    return _fits(first, second) or _fits(second, first)


def _is_digest_of(stored: re.Match[str], value: Any) -> bool:
    # Release 0.4 stored URLs masked, and a copy of such a checkpoint has the digest of the masked
    # URL. So try that form too.
    candidates = [value, mask_urls(value)] if isinstance(value, str) else [value]
    return any(_digest(each, stored["salt"]) == stored["digest"] for each in candidates)


def _fits(masked: Any, value: Any) -> bool:
    """Returns whether `value` could be the text that was masked to give `masked`."""
    if not (isinstance(masked, str) and isinstance(value, str) and MASK in masked):
        return False
    if masked.count(MASK) == value.count(MASK):  # Then they hide the same parts.
        return masked == value
    head, *middle, tail = masked.split(MASK)
    if not value.startswith(head):
        return False
    position = len(head)
    for part in middle:
        position = value.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return value.endswith(tail, position)


def _children(container: dict[str, Any] | list[Any]) -> list[tuple[str, Any]]:
    if isinstance(container, dict):
        return list(container.items())
    return [(str(index), item) for index, item in enumerate(container)]
