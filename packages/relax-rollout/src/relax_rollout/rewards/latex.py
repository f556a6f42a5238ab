"""Normalize the LaTeX of a mathematical answer, and split it at brackets and separators."""

import re
import unicodedata

_SYMBOLS = {
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{MULTIPLICATION SIGN}": r"\times ",
    "\N{MIDDLE DOT}": r"\cdot ",
    "\N{DOT OPERATOR}": r"\cdot ",
    "\N{DIVISION SIGN}": "/",
    "\N{FRACTION SLASH}": "/",
    "\N{PLUS-MINUS SIGN}": r"\pm ",
    "\N{LESS-THAN OR EQUAL TO}": r"\le ",
    "\N{GREATER-THAN OR EQUAL TO}": r"\ge ",
    "\N{NOT EQUAL TO}": r"\ne ",
    "\N{ALMOST EQUAL TO}": r"\approx ",
    "\N{ELEMENT OF}": r"\in ",
    "\N{UNION}": r"\cup ",
    "\N{EMPTY SET}": r"\emptyset ",
    "\N{INFINITY}": r"\infty ",
    "\N{GREEK SMALL LETTER PI}": r"\pi ",
    "\N{SQUARE ROOT}": r"\sqrt ",
}
_TEXT = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|it|sf)|mbox)\s*\{"
_SPACING = r"\\[,;: ]|\\q?quad|~"
_DELIMITERS = r"\\?\$|\\[()\[\]]"
_FUNCTIONS = "sqrt|(?:arc)?(?:sin|cos|tan)|log|ln|exp|pi"
# These apply in order. Some match a matrix's row break first, so that it is not read as the start of a command.
_REWRITES = [
    (r"(?<!\\)\\\\(?=[a-z]{2,}\b)(?!.*\\end)", r"\\"),  # A command that was escaped twice.
    (rf"(\\\\)|{_DELIMITERS}|[\u20ac\u00a3\u00a5]|\\(?:displaystyle|euro|pounds)", r"\1"),
    (r"\\(?:left|right|[bB]igg?[lr]?)(?![A-Za-z])\.?", ""),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"(\\(?:frac|binom)) *(\d|\\pi)", r"\1{\2}"),
    (r"(\\(?:frac|binom) *\{[^{}]+\}) *(\d|\\pi)", r"\1{\2}"),
    (rf"\\operatorname\{{({_FUNCTIONS})\}}", r"\\\1 "),
    (r"\\sqrt +(\d+)", r"\\sqrt{\1}"),
    (r"(?<=\d) *(?:\{, ?\}|,\\!) *(?=\d{3}(?!\d))", r"\\,"),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(\\\\)|\\!", r"\1"),
    (rf"(\\\\)|{_SPACING}", r"\1 "),
    (r"\s+", " "),
    (r"\{\\rm\b ?", r"\\text{"),
    (_TEXT, r"\\text{"),
    (r"\\text\{ ?\}", " "),
    (r"\^ ?\{?(\\text\{(?:st|nd|rd|th)\})\}?$", r"\1"),
    (r"\\text\{ ?\\AA ?\}|\\AA\b", r"\\text{angstrom}"),
    (r"\\text\{([ei])\}", r" \1"),
    (r"\\text\{ ?(,? ?(?:and|or)|,) ?\}", r" \1 "),
    (r"\\text\{ ?(?:\\?%|per ?cent) ?\}|\\%|(?<![A-Za-z])(?:per ?cent(?:age)?|pct)\b", "%"),
    (r"\^ ?\\circ|\^ ?\{ ?\\circ ?\}|\\(?:text)?degree", "\N{DEGREE SIGN}"),
    (r"\\leq(?:slant)?|<=", r"\\le "),
    (r"\\geq(?:slant)?|>=", r"\\ge "),
    (r"\\neq", r"\\ne "),
    (r"\\lt(?![a-z])", "<"),
    (r"\\gt(?![a-z])", ">"),
    (r"\\[lr]?vert|(?<!\\)\\\|", "|"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\varnothing|\\\{ ?\\\}", r"\\emptyset"),
    (r"(?<![\\A-Za-z])(?:[Ii]nfinity|inf)\b", r"\\infty"),
    (r"\b(?:np|numpy|math)\.(?=[a-z])", ""),
    (r"\\?sqrt ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
    (rf"(?<![\\A-Za-z])({_FUNCTIONS})(?![A-Za-z])", r"\\\1"),
    (r"\*\*", "^"),
    (r"(?<=\d)\.(?![\d.]|\\overline|\\bar|\\dot)", ""),
]
_SUPERSCRIPT = re.compile("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_SPACED_DIGITS = re.compile(r"(?<![\d.^_])\d{1,3}(?: \d{3})+(?!\d)|\.\d{3}(?: \d{3})*(?: \d{1,3})(?!\d)")
_MARKUP = re.compile(rf"{_TEXT}|\\(?:mathbf|boxed)\s*\{{|{_DELIMITERS}|{_SPACING}|[{{}}]")
_WRAPPER = re.compile(r"\\(?:text|mathbf|boldsymbol|bm|underline|boxed|fbox) ?(?=\{)")
_BRACKET = r"(?P<open>\\begin|\\\{|[({\[])|(?P<close>\\end|\\\}|[)}\]])"
_QUALIFIER = re.compile(
    r"\b(?:or|not|no|maybe|perhaps|possibly|than|least|most|plus|minus|over|under|halves|thirds|fourths|factorial)\b"
    r"|\band more|^ ?(?:squared|cubed)",
    re.IGNORECASE,
)


def normalize(text: str) -> str:
    text = _SUPERSCRIPT.sub(lambda match: f"^{{{match[0]}}}", text)
    text = unicodedata.normalize("NFKC", _VULGAR_FRACTION.sub(r" \g<0>", text)).translate(str.maketrans(_SYMBOLS))
    text = " ".join(text.split())
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = _SPACED_DIGITS.sub(lambda match: match[0].replace(" ", ""), " ".join(text.split()))
    return text.rstrip(" .,;")


def plain_text(text: str) -> str:
    """The text without LaTeX's fonts, spacing, braces and math delimiters."""
    return " ".join(_MARKUP.sub(lambda match: "" if match[0] in "{}" else " ", text).split())


def is_unit(words: str) -> bool:
    """Whether these words can stand beside a value without changing it or hedging it."""
    return all(char.isalpha() or char in " .,'/()-\N{DEGREE SIGN}" for char in words) and not _QUALIFIER.search(words)


def split(text: str, separator: str) -> list[str]:
    """Split at the pattern `separator`, outside all brackets. Odd entries are the separators."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(rf"{_BRACKET}|(?P<separator>{separator})|\\\\", text):
        depth += bool(token["open"]) - bool(token["close"])
        if token["separator"] and depth == 0:
            parts += [text[start : token.start()].strip(), token[0]]
            start = token.end()
    return [*parts, text[start:].strip()]


def bracketed(text: str) -> tuple[str, str, str] | None:
    """The opening bracket, the contents and the closing bracket, if one pair encloses the whole text."""
    tokens = [token for token in re.finditer(rf"{_BRACKET}|\\\\", text) if token.lastgroup]
    if len(tokens) < 2 or tokens[0].start() or tokens[-1].end() < len(text):
        return None
    depth = 0
    for token in tokens:
        depth += 1 if token["open"] else -1
        if (depth <= 0) != (token is tokens[-1]):
            return None
    return tokens[0][0], text[tokens[0].end() : tokens[-1].start()].strip(), tokens[-1][0]


def unwrap(text: str) -> str:
    """The text without the fonts and boxes that enclose all of it."""
    while (wrapper := _WRAPPER.match(text)) and (group := bracketed(text[wrapper.end() :])):
        text = group[1]
    return text


def nesting(text: str) -> int:
    """The greatest depth of brackets in the text."""
    depth = deepest = 0
    for token in re.finditer(_BRACKET, text):
        depth = depth + 1 if token["open"] else max(0, depth - 1)
        deepest = max(deepest, depth)
    return deepest
