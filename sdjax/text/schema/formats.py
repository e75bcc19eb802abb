"""The values of `format` that are enforced, as patterns. Any other is an annotation, as it is to a validator."""

from sdjax.text.schema.patterns import Pattern

_HEX = "[0-9a-fA-F]"

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"(\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?([zZ]|[+-]{_MINUTE})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DAYS = r"(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)"

_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_EDGE, _INNER = "[a-zA-Z0-9]", "[a-zA-Z0-9-]"
# Dashes as a label's third and fourth characters would announce Punycode, which no pattern can check.
_LABEL = f"{_EDGE}(({_INNER}{{0,2}}|{_INNER}({_EDGE}{_INNER}|-{_EDGE}){_INNER}{{0,58}}){_EDGE})?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_MAIL_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_EMAIL = rf"{_MAIL_WORD}(\.{_MAIL_WORD})*@{_HOSTNAME}"


def _groups(least: int, most: int) -> str:
    """Returns the pattern for this many groups of an IPv6 address."""
    if not most:
        return ""
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}"


def _in_uri(extra: str) -> str:
    """Returns the pattern for one character of a URI, where these are allowed beside those that always are."""
    return rf"([\w.~!$&'()*+,;={extra}-]|%{_HEX}{{2}})"


_SHORTENED = [f"{_groups(before, before)}::{_groups(0, 7 - before)}" for before in range(8)]
_IPV6 = f"({'|'.join([_groups(8, 8), *_SHORTENED, f'::[fF]{{4}}:{_IPV4}'])})"
_SEGMENTS = f"(/{_in_uri(':@/')}*)?"
_AUTHORITY = rf"//({_in_uri(':')}*@)?({_in_uri('')}*|\[{_IPV6}\])(:\d*)?{_SEGMENTS}"
_QUERY = rf"(\?{_in_uri(':@/?')}*)?(#{_in_uri(':@/?')}*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}|/?({_in_uri(':@')}+{_SEGMENTS})?){_QUERY}"
_RELATIVE = f"({_AUTHORITY}|/({_in_uri(':@')}+{_SEGMENTS})?|({_in_uri('@')}+{_SEGMENTS})?){_QUERY}"
_VARIABLE = r"\w+(\.\w+)*(\*|:[1-9]\d{0,3})?"
_POINTER = "(/([^/~]|~[01])*)*"

_ESCAPE = r"\\[^0-9A-Za-z\n]|\\[dDwWsSnrt]"
_CLASS = rf"\[\^?(a-[f-z]|A-[F-Z]|[01]-[1-9]|[^\[\]\\^-]|{_ESCAPE})+-?\]"
_COUNT = r"(([*+?]|\{(\d{1,3},?|[01],[1-9]|\d,[1-9]\d{1,2})\})\??)?"


def _regex(depth: int) -> str:
    """Returns the pattern for the usual regular expressions, whose groups nest at most this deep."""
    group = rf"|\((\?:)?{_regex(depth - 1)}\)" if depth else ""
    return rf"([|^$]|\\b|([^\\^$|*+?()\[\]{{}}]|{_ESCAPE}|{_CLASS}{group}){_COUNT})*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"


_WHOLE_TEXTS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P({_DAYS}({_HOURS})?|{_HOURS}|\d+W)",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": _uuid(_HEX, _HEX),
    "regex": _regex(depth=3),
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    "uri-template": rf"([\w.~!$&()*+,;=:@/?#-]|%{_HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*",
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    **dict.fromkeys(("hostname", "idn-hostname"), rf"(?=.{{1,253}}$){_HOSTNAME}"),
    **dict.fromkeys(("uri", "iri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), f"{_URI}|{_RELATIVE}"),
    # pydantic writes these.
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
}
FORMATS = {name: Pattern(f"^({text})$") for name, text in _WHOLE_TEXTS.items()}
