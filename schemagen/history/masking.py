"""Finds the secrets in a config, and puts a mask in their place before anything sees them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from schemagen.plan.paths import Path, any_covers, parse_patterns
from schemagen.plan.spec import Spec

MASK = "**********"

_PASSWORDS = ("password", "passwd", "passphrase")
# They also count at the end of a longer word, as in PGPASSWORD.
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

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_URL_AFTER_SCHEME = re.compile(r"(?<=://)\S+")
_PORT = re.compile(r"[0-9]+([/?,]|$)")
_QUERY_VALUE = re.compile(r"(?<![^&#])([^&#=]*=)[^&#]+")
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=(?=\S)")
_LOCAL_PATH = re.compile(r"^~?/[\w.-]+/?$|(?:file://|(?<![^\s=,:\"'(\[]))~?/[\w.-]+/[^\s,\"')\]]*")

_MIN_ECHO = 8  # A shorter secret is in other texts by chance.
_MAX_ECHOES = 100


@dataclass(frozen=True)
class Secrets:
    """The rule for what is secret, with a schema's corrections to it."""

    also: tuple[Path, ...] = ()
    exempt: tuple[Path, ...] = ()

    @classmethod
    def of(cls, spec: Spec) -> "Secrets":
        return cls(parse_patterns(spec.secrets), parse_patterns(spec.not_secret))

    def mask(self, value: Any, key: Path = ()) -> Any:
        """A copy of a JSON value without its secrets. `key` is where it lies in the config."""
        # A token may be repeated under an innocent key, as in a copy of the command line.
        found = {text for text in self._find(value, key) if len(text) >= _MIN_ECHO}
        echoes = sorted(found, key=lambda text: (-len(text), text))[:_MAX_ECHOES]
        return self._mask(value, key, echoes)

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
        return _mask_assignments(mask_urls(value))

    def _mask_list(self, items: list[Any], key: Path, echoes: list[str]) -> list[Any]:
        masked = []
        flag = ""  # In `["--hf-token", "abc"]`, it names the item after it.
        for index, item in _children(items):
            masked.append(self._mask(item, (*key, flag or index), echoes))
            is_flag = isinstance(item, str) and item.startswith("--") and "=" not in item
            flag = item if is_flag else ""
        return masked


def is_secret_name(name: str) -> bool:
    """Whether a key's last words say that it holds a secret, in any letter case or style."""
    words = [word.lower() for word in _WORD.findall(name)]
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


def _word_before(words: list[str], ending: str) -> str:
    """It is `api` in both `api_key` and `APIKEY`."""
    stem = words[-1].removesuffix(ending)
    if stem or len(words) == 1:
        return stem
    return words[-2]


def mask_urls(text: str) -> str:
    """Masks the password and the values of the query in each URL that the text holds."""

    def mask(url: re.Match[str]) -> str:
        is_web = text.endswith(("http://", "https://"), 0, url.start())
        address, mark, query = _mask_login(url[0], is_web).partition("?")
        return address + mark + _QUERY_VALUE.sub(rf"\1{MASK}", query)

    return _URL_AFTER_SCHEME.sub(mask, text)


def _mask_login(url: str, is_web: bool) -> str:
    """`url` lacks its scheme. A password may hold any character, since few people escape it."""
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
    """As in `--hf_token=abc`, or `host=db password=abc`."""

    def mask(word: re.Match[str]) -> str:
        for assignment in _ASSIGNMENT.finditer(word[0]):
            is_masked = word[0].startswith(MASK, assignment.end())
            if is_secret_name(assignment[1]) and not is_masked:
                return word[0][: assignment.end()] + MASK
        return word[0]

    return re.sub(r"\S+", mask, text) if "=" in text else text


def mask_local_paths(value: Any) -> Any:
    """A copy of a JSON value without absolute paths, which may name a user or a machine."""
    if isinstance(value, list):
        return [mask_local_paths(item) for item in value]
    if isinstance(value, dict):
        return {mask_local_paths(name): mask_local_paths(inner) for name, inner in value.items()}
    if isinstance(value, str):
        return _LOCAL_PATH.sub(MASK, value)
    return value


def may_be_equal(first: Any, second: Any) -> bool:
    """Whether two values differ only in what a mask hides, in either of them."""
    return _fits(first, second) or _fits(second, first)


def _fits(masked: Any, value: Any) -> bool:
    if masked == MASK:
        return True
    if not (isinstance(masked, str) and isinstance(value, str) and MASK in masked):
        return False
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
