"""Read which options of a multiple-choice question an answer picks."""

import re

from relax_rollout.rewards import latex

_LEAD_IN = re.compile(r"(?:(?:the|my|correct|final|best|answers?|options?|choices?|is|are)\b[ :]*)+", re.IGNORECASE)
_LIST_OF = r"[(\[]?{0}[)\]]?(?:(?:[ ,;&]|\band\b)+[(\[]?{0}[)\]]?)*\.?"
_OPTIONS = re.compile("|".join(_LIST_OF.format(option) for option in ("[A-Za-z]", r"\d\d?")))
_OPTION_AND_TEXT = re.compile(
    r"(?:[(\[](?P<enclosed>[A-Za-z]|\d{1,2})[)\]][.:]?"
    r"|(?P<marked>[A-Z]|(?:[a-z]|\d{1,2})(?=[.):] ))(?:[.):]| -| [\u2013\u2014])"
    r"|(?P<bare>[B-HJ-Z](?=,? )|[AI](?= [^a-z]| is\b| because\b)),?)(?P<text>.*)"
)
_HEDGE = r"(?i:\b(?:or|maybe|perhaps|possibly|alternatively|also|could be|might be)\b)[ ,:]*(?i:option )?"
# An option's own text may hold a capital, as "Vitamin D" and "Both A and B" do.
_OTHER_OPTION = re.compile(
    rf"^(?:[ ,;/&]|and\b)*\(?[A-J]\)?(?:[.)]?$|[.)] )|(?<!\b[A-J] ){_HEDGE}\(?[A-J]\b|^ ?or\b|^ ?/"
    r"|(?:[,;|]|\band) \(?[A-J][.):] |\([A-J]\)(?! and|$)|\b[A-J]\) |\b[A-J]\. .*\b[A-J]\. "
)
_DENIAL = re.compile(r" ?(?:is not|isn't|is wrong|is incorrect)\b")
_INITIAL_AND_NAME = re.compile(r"[A-Z]\. ?([^\W\d]{3,})\.?")
_MAX_LENGTH = 2000


def same_choice(answer: str, label: str) -> bool:
    """In `C. elegans` and `C. difficile` the letter is an initial, so a single word after it must match too."""
    if read_choice(answer) != read_choice(label):
        return False
    given, wanted = (_INITIAL_AND_NAME.fullmatch(text.strip()) for text in (answer, label))
    return not (given and wanted) or given[1].casefold() == wanted[1].casefold()


def read_choice(text: str) -> str:
    """The options that `text` picks, as `B` or `A,C`. Any other text, such as a hedge, is returned in lower case."""
    lines = " | ".join(filter(str.strip, text[:_MAX_LENGTH].splitlines()))
    text = latex.plain_text(lines.replace("*", "")).strip("`'\" |")
    lead_in = _LEAD_IN.match(text)
    rest = text[lead_in.end() :] if lead_in else text
    if _OPTIONS.fullmatch(rest):
        return ",".join(sorted(set(re.findall(r"\b(?:[A-Z]|\d+)\b", rest.upper()))))
    if re.fullmatch("[A-J]+", rest) and list(rest) == sorted(set(rest)):
        return ",".join(rest)
    option = _OPTION_AND_TEXT.fullmatch(rest)
    if option and not (_OTHER_OPTION.search(option["text"]) or _DENIAL.match(option["text"])):
        return (option["enclosed"] or option["marked"] or option["bare"]).upper()
    return text.rstrip(".").casefold()
